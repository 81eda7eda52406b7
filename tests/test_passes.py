"""What each pass does to a small example, as text in tests/golden/.

After an intended change, `FXVAE_UPDATE_GOLDEN=1 pytest tests/test_passes.py` writes the files anew.
"""

import inspect
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fxvae.driver import passes
from fxvae.driver.plan import partition
from fxvae.errors import PlanError
from fxvae.ir.plan import Plan
from fxvae.ir.program import Program
from fxvae.lower.emit import emit
from fxvae.lower.outline import outline
from fxvae.options import Options
from fxvae.partition.search import choose_plan
from tests.listing import graph_text, module_text, plan_text
from tests.splitting import run_split, skip, visit_graphs

GOLDEN = Path(__file__).with_name("golden")


def capture(fn, *shapes):
    programs = []

    def visit(dynamo_graph, values):
        planned = partition(dynamo_graph, values, 1, Options(optimize=False))
        programs.append(planned.captured)
        return skip(planned, dynamo_graph, values)

    visit_graphs(fn, [torch.zeros(shape) for shape in shapes], visit, fullgraph=True)
    return programs[0]


def plan(fn, *shapes, ranks=2):
    """The plan as the rules leave it, with the rows divided among ``ranks``."""
    options = Options.for_ranks({"grid": (ranks, 1), "hide_exchanges": False}, ranks)
    return choose_plan(capture(fn, *shapes), ranks, options, optimize=lambda plan: plan)


def text(ir):
    if isinstance(ir, Plan):
        return plan_text(ir)
    return graph_text(ir.graph) if isinstance(ir, Program) else module_text(ir)


def check(name, ir, run=None):
    before = text(ir)
    result = (run or getattr(passes, name))(ir)
    after = text(passes.remove_dead_code(result) if isinstance(result, Program) else result)
    assert before != after
    actual, path = f"== before\n{before}\n\n== after\n{after}\n", GOLDEN / f"{name}.txt"
    if os.environ.get("FXVAE_UPDATE_GOLDEN"):
        path.write_text(actual)
    assert actual == path.read_text()


def test_every_pass_has_a_golden_file():
    stages = ("fxvae.simplify", "fxvae.optimize", "fxvae.lower")
    functions = inspect.getmembers(passes, inspect.isfunction)
    listed = {name for name, function in functions if function.__module__.startswith(stages)}
    assert listed - {path.stem for path in GOLDEN.glob("*.txt")} == {"copy_program"}


def test_a_copied_program_shares_no_node_with_the_original():
    program = capture(lambda x: x.sin(), (2, 2))
    copy = passes.copy_program(program)
    assert text(copy) == text(program)
    assert set(copy.graph.nodes).isdisjoint(program.graph.nodes)


def test_remove_dead_code():
    program = capture(lambda x: (x.sin(), x.cos()), (2, 2))
    program.graph.output_node().args = (tuple(program.outputs[:1]),)
    check("remove_dead_code", program)


def test_join_once():
    def grow(a, b, c):
        return torch.cat([torch.cat([a, b]), c])

    check("join_once", capture(grow, (1, 4), (1, 4), (1, 4)))


def test_sum_replicated_taps():
    def causal(frame, w):
        return F.conv3d(F.pad(frame, [0, 0, 0, 0, 2, 0], "replicate"), w)

    check("sum_replicated_taps", capture(causal, (1, 2, 1, 8, 8), (2, 2, 3, 3, 3)))


def test_drop_idle_taps():
    def causal(frame, w):
        return F.conv3d(F.pad(frame, [1, 1, 1, 1, 2, 0]), w)

    check("drop_idle_taps", capture(causal, (1, 2, 1, 8, 8), (2, 2, 3, 3, 3)))


def test_flatten_single_frame():
    program = capture(lambda x, w: F.conv3d(x, w), (1, 2, 1, 8, 8), (2, 2, 1, 3, 3))
    check("flatten_single_frame", program)


def test_fold_upsampling():
    def upsample(x, w):
        return F.conv2d(F.interpolate(x, scale_factor=2), w, padding=1)

    check("fold_upsampling", capture(upsample, (1, 2, 4, 4), (5, 2, 3, 3)))


def test_attend_by_blocks():
    def frame_causal(x):
        frame = torch.arange(6) // 3
        return F.scaled_dot_product_attention(x, x, x, frame[:, None] >= frame)

    check("attend_by_blocks", capture(frame_causal, (1, 1, 6, 4)))


def test_step_along_grids():
    def in_runs(x, w):
        return torch.cat([F.linear(run, w).relu() for run in x.flatten(0, 1).split(7)])

    check("step_along_grids", capture(in_runs, (4, 5, 3), (2, 3)))


def test_fold_writes():
    def biased(x):
        bias = torch.zeros(4, 4)
        bias[0], bias[1] = -9, -9
        return x + bias

    check("fold_writes", capture(biased, (4, 4)))


def with_a_cache(x, w):
    first = F.conv2d(x, w)
    return F.conv2d(F.conv2d(F.conv2d(first, w), w), w) + first[:1]


def test_copy_slices_early():
    check("copy_slices_early", plan(with_a_cache, (4, 2, 8, 8), (2, 2, 1, 1)))


def test_combine_collectives():
    def block(x, w):
        y = x.sin()
        return F.conv2d(F.silu(y - y.amax((2, 3), keepdim=True)), w, padding=1)

    combine = partial(passes.combine_collectives, gather_only=False)
    check("combine_collectives", plan(block, (1, 2, 8, 6), (2, 2, 3, 3)), combine)


def frames(x, w, v):
    parts = []
    for i in range(len(x)):
        hidden = F.conv2d(x[i : i + 1], w)
        parts.append(F.conv2d(hidden, v))
    return torch.cat(parts)


FRAMES = (3, 2, 8, 6), (4, 2, 1, 1), (1, 4, 1, 1)


def test_write_output_in_place():
    write = partial(passes.write_output_in_place, options=Options())
    check("write_output_in_place", plan(frames, *FRAMES), write)


def test_mark_iterations():
    check("mark_iterations", emit(plan(frames, *FRAMES, ranks=1), 0, ""))


def test_outline():
    module = passes.mark_iterations(emit(plan(frames, *FRAMES, ranks=1), 0, ""))
    check("outline", module, partial(outline, channels_last=False))


def widen_and_narrow(x, w, v):
    return F.conv2d(F.conv2d(x, w), v)


WIDE = (1, 1, 16, 4), (32, 1, 1, 1), (1, 32, 1, 1)


def test_a_plan_is_verified_right_after_each_pass(monkeypatch):
    def reverse(plan):
        return replace(plan, steps=plan.steps[::-1])

    # Combining puts the rank's steps back in order, so only a check between the passes can fail.
    monkeypatch.setattr(passes, "copy_slices_early", reverse)
    monkeypatch.setattr(passes, "combine_collectives", lambda plan, gather_only: reverse(plan))
    with pytest.raises(PlanError, match="too early"):
        run_split(widen_and_narrow, *map(torch.zeros, WIDE), grid=1)
