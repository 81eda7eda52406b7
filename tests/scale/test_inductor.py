"""What Inductor is given, and what it keeps on disk."""

import pytest
import torch
from torch._dynamo.utils import counters

from fxvae.passes.writer import Writer
from fxvae.program import TensorType
from fxvae.targets.cache import forget_compiled
from fxvae.targets.hints import add_hints
from fxvae.targets.inductor import compile_inductor
from tests.scale.models import Recording, residual
from tests.splitting import check_split, ramp

aten = torch.ops.aten


def test_hints_change_no_value():
    compiler = Recording()

    def hinted(module, inputs):
        add_hints(module)
        return compiler(module, inputs)

    check_split(residual().double(), ramp(1, 2, 13, 11), grid=(2, 2), compiler=hinted)
    assert compiler.count("as_strided") == 4 * 4, "a scale and a shift for two norms on each rank"
    formats = (n.kwargs.get("memory_format") for n in compiler.graphs[0].graph.nodes)
    assert torch.channels_last in formats


@pytest.mark.slow
def test_a_returned_cache_has_memory_of_its_own():
    writer, clip = Writer(), torch.randn(1, 8, 6, 4, 4)
    x = aten.sin.default(writer.input("clip", TensorType.of(clip)))
    cache = aten.clone.default(aten.slice.Tensor(aten.view.default(x, [1, 6, 128]), 1, 4, 6))
    total = aten.mm.default(aten.view.default(x, [48, 16]), aten.view.default(x, [16, 48]))
    cache, _ = compile_inductor(writer.finish([cache, total]), [clip], {})(clip)
    assert cache.untyped_storage().nbytes() == cache.nbytes
    torch.testing.assert_close(cache, clip.sin().view(1, 6, 128)[:, 4:])


@pytest.mark.slow
@torch.no_grad()
def test_compiled_code_is_found_on_disk_and_not_taken_for_another_graphs():
    def hits(offsets):
        def shift(x):
            return x.sin() + torch.tensor(offsets).view(3, 3)

        torch.compiler.reset()
        forget_compiled()
        counters.clear()
        x = torch.randn(1, 1, 3, 3)
        compiled = torch.compile(shift, backend="vae_pp", options={"compiler": "inductor"})
        torch.testing.assert_close(compiled(x), shift(x))
        return counters["inductor"]["fxgraph_cache_hit"]

    first, second = torch.rand(2, 9).tolist()
    hits(first)
    hits(second)
    assert hits(first) == 1
