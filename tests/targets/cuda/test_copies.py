"""The kernel that does many copies in one launch, in Triton's interpreter, against ``copy_``."""

import random

import pytest
import torch

from fxvae.ir.types import TensorType
from fxvae.targets.schedule.copies import KINDS, Batch, batch_copies
from fxvae.targets.schedule.executor import Executor
from fxvae.targets.schedule.steps import Schedule, ScheduledCall
from fxvae.targets.schedule.views import View

aten = torch.ops.aten
PAIRS = [*KINDS, *((x, x) for x in (torch.bool, torch.bfloat16, torch.float32, torch.float64))]


def window(shape, dtype, draw):
    """A new tensor in any order, and a view of ``shape`` inside it."""
    margins = [draw.choice([0, 0, 1, 4]) for _ in shape]
    whole = tuple(size + 2 * margin for size, margin in zip(shape, margins, strict=True))
    order = draw.choice(
        [tuple(range(len(shape))), tuple(draw.sample(range(len(shape)), len(shape)))]
    )
    view = tensor = View.dense(TensorType(whole, dtype, torch.device("cuda")), order)
    for dim, margin in enumerate(margins):
        view = view.through(aten.slice.Tensor, dim, margin, margin + shape[dim])
    return tensor, view


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_copies_what_its_copies_would(seed):
    draw, tensors, steps = random.Random(seed), [], []
    for read, written in PAIRS * 2:
        shape = tuple(draw.choice([1, 3, 8, 12]) for _ in range(draw.randrange(5)))
        narrow = tuple(1 if draw.random() < 0.1 else size for size in shape)
        (first, source), (second, to) = window(narrow, read, draw), window(shape, written, draw)
        tensors += first, second
        steps.append(ScheduledCall(torch.Tensor.copy_, (to, source)))
    apart = Schedule(tensors, {}, steps, tensors)
    batched = batch_copies(apart)
    assert [type(step.action) for step in batched.steps] == [Batch] * 3

    def run(schedule):
        for storage in (*schedule.constants, *(x.storage for x in tensors)):
            storage.device = torch.device("cpu")
        torch.manual_seed(seed)
        values = (torch.randint(-50, 50, [x.storage.numel]).to(x.storage.dtype) for x in tensors)
        inputs = (v.as_strided(x.shape, x.strides) for v, x in zip(values, tensors, strict=True))
        return Executor(schedule, [])(*inputs)

    torch.testing.assert_close(run(batched), run(apart), rtol=0, atol=0)


def test_a_copy_waits_for_its_source_and_an_overwrite_stays_in_place():
    a, b, c, d = (
        View.dense(TensorType((4,), torch.float32, torch.device("cuda")), (0,)) for _ in "abcd"
    )
    steps = [ScheduledCall(torch.Tensor.copy_, pair) for pair in ((b, a), (c, b))]
    steps.append(ScheduledCall(torch.Tensor.copy_, (c, d), overwrites=True))
    assert batch_copies(Schedule([a, d], {}, steps, [c])).steps == steps
