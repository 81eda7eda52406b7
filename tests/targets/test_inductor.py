"""What Inductor is given of a graph with fixed sizes, and what it keeps on disk."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cpp_builder

from fxvae.ir.builder import GraphBuilder
from fxvae.ir.metadata import type_of
from fxvae.ir.types import TensorType
from fxvae.targets.whole_graph.cache import forget_compiled
from fxvae.targets.whole_graph.inductor import compile_inductor, inductor_settings
from fxvae.targets.whole_graph.inductor.workarounds import apply_workarounds
from tests.models.layers import Causal, Recording, residual
from tests.ranks import on_ranks
from tests.splitting import check_split, ramp, relative_error
from tests.zoo import ZOO, unwrap

aten = torch.ops.aten
STATIC = {"compiler": "inductor", "shapes": "static"}


class Hinted(Recording):
    def __call__(self, module, inputs):
        apply_workarounds(module)
        return super().__call__(module, inputs)

    def calls(self, op):
        return [n for m in self.graphs for n in m.graph.find_nodes(op="call_function", target=op)]


def test_workarounds_change_no_value():
    compiler = Hinted()
    check_split(residual().double(), ramp(1, 2, 13, 11), grid=(2, 2), compiler=compiler)
    assert compiler.count("as_strided") == 4 * 4, "a scale and a shift for two norms on each rank"
    formats = (n.kwargs.get("memory_format") for n in compiler.graphs[0].graph.nodes)
    assert torch.channels_last in formats


@pytest.mark.parametrize("mode", ["constant", "replicate"])
def test_cache_padding_and_halo_are_joined_by_one_cat(mode):
    compiler, z = Hinted(), ramp(1, 2, 4, 19, 17)
    model = Causal(mode=mode).double()
    check_split(model.decode, z, grid=(2, 2), compiler=compiler, hide_exchanges=False)
    assert compiler.calls(aten.slice_scatter.default)
    for cat in compiler.calls(aten.cat.default):
        assert [user.target for user in cat.users] != [aten.cat.default]


def test_the_halo_to_send_is_computed_apart():
    compiler, gain = Hinted(), torch.rand(2, 1, 11).double()
    conv = torch.nn.Conv2d(2, 2, 3, padding=1).double()

    def layer(x):
        return conv(torch.nn.functional.silu(conv(x) * gain))

    check_split(layer, ramp(1, 2, 27, 11), grid=(3, 1), compiler=compiler, hide_exchanges=False)
    rows = sorted(type_of(node).shape[2] for node in compiler.calls(aten.silu.default))
    assert rows == [1, 1, 1, 1, 9, 9, 9]
    assert all(len(node.users) == 1 for node in compiler.calls(aten.silu.default))


@pytest.mark.parametrize("given", [{}, {"cpp.enable_floating_point_contract_flag": "fast"}])
def test_gcc_may_not_share_places_on_the_stack(given):
    with torch._inductor.config.patch(inductor_settings(given)):
        options = cpp_builder.CppOptions()
        command = cpp_builder.CppBuilder("kernel", "kernel.cpp", options).get_command_line().split()
    assert ("-fstack-reuse=none" in command) == cpp_builder.is_gcc()
    assert ("-ffp-contract=fast" in command) == bool(given)


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_kernel_that_gcc_12_gets_wrong():
    """It takes AVX-512, and a shard of 6 rows and 11 columns."""
    assert max(on_ranks(2, error_of_ltx_encoder, seconds=800)) < 1e-4


@torch.no_grad()
def error_of_ltx_encoder():
    vae, x = ZOO["ltx"].build(), ZOO["ltx"].sample(13, 11)
    encode = torch.compile(vae.encode, backend="vae_pp", options=STATIC)
    return relative_error(unwrap(encode(x)), unwrap(vae.encode(x)))


@pytest.mark.slow
def test_a_returned_cache_has_memory_of_its_own():
    builder, clip = GraphBuilder(), torch.randn(1, 8, 6, 4, 4)
    x = aten.sin.default(builder.input("clip", TensorType.of(clip)))
    cache = aten.clone.default(aten.slice.Tensor(aten.view.default(x, [1, 6, 128]), 1, 4, 6))
    total = aten.mm.default(aten.view.default(x, [48, 16]), aten.view.default(x, [16, 48]))
    cache, _ = compile_inductor(builder.finish([cache, total]), [clip], {})(clip)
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
        compiled = torch.compile(shift, backend="vae_pp", options=STATIC)
        torch.testing.assert_close(compiled(x), shift(x))
        return counters["inductor"]["fxgraph_cache_hit"]

    first, second = torch.rand(2, 9).tolist()
    hits(first)
    hits(second)
    assert hits(first) == 1
