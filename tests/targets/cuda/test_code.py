"""The code of a rank whose tensors are on "cuda": what it launches, and that it compiles."""

import re

import pytest
import torch
from torch._inductor.codecache import PyCodeCache

from fxvae.api.offline import skip, visit_graphs
from fxvae.ir.ops import is_collective
from fxvae.options import Options
from fxvae.pipeline import partition
from fxvae.targets import inductor
from tests.targets.cuda.generation import generating, workload

#: Not the current device, so that a tensor which is made on that one shows.
DEVICE = torch.device("cuda:3")
RANK, GRID = 1, (2, 2)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("name", "direction", "dtype", "options"),
    [
        ("sd", "decode", torch.bfloat16, {}),
        ("sd", "encode", torch.float32, {"exchange": "all_gather"}),
        ("wan21", "decode", torch.bfloat16, {}),
    ],
    ids=str,
)
def test_a_ranks_code_compiles_for_sm_90(name, direction, dtype, options, monkeypatch):
    vae, function, x = workload(name, direction)
    vae.to(dtype).to(DEVICE)
    parsed, given = Options.parse({"grid": GRID, **options}), []

    def compile_(module, *args, compile_=inductor.compile_inductor):
        ops = [node.target._opname for node in module.graph.nodes if is_collective(node)]
        given.append([op for op in ops if op != "wait_tensor"])
        return compile_(module, *args)

    def visit(source, values):
        planned = partition(source, values, parsed.grid.size, parsed)
        planned.compile(planned.lower(RANK, "group"), source.tensors(values))
        return skip(planned, source, values)

    monkeypatch.setattr(inductor, "compile_inductor", compile_)
    with generating() as generated:
        visit_graphs(function, [x.to(dtype).to(DEVICE)], visit, options=parsed)

    assert any(given), "nothing is exchanged"
    for code, collectives in zip(generated, given, strict=True):
        assert re.findall(r"= torch\.ops\._c10d_functional\.(all_\w+)\.", code.call) == collectives
        assert code.call.count("wait_tensor.default(") == len(collectives)
        assert set(re.findall(r"set_device\((\d)\)", code.call)) == {str(DEVICE.index)}
        assert all(x.device == DEVICE for x in code.constants.values())
        assert not re.findall(r"empty_strided_cpu|cpp_fused|\.item\(\)", code.call), "host work"
    kernels = {each for code in generated for each in code.kernels.items()}
    assert kernels
    for kernel_name, source in kernels:
        kernel = getattr(PyCodeCache.load(source), kernel_name)
        assert_compiles(kernel)


def assert_compiles(kernel):
    """In the first of the configurations among which a GPU would choose by timing them."""
    with torch._inductor.config.patch(use_static_triton_launcher=False):
        binary = kernel._precompile_config(kernel.configs[0]).kernel
    assert ".target sm_90" in binary.asm["ptx"]
    assert binary.asm["cubin"].startswith(b"\x7fELF")
