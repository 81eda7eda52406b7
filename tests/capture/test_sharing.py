"""Inputs, intermediates and results share memory exactly where they do on one device."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import graph_break

import fxvae
from fxvae.capture.strides import Strided, by_slicing
from tests.splitting import ramp, run_split, weight


def on_one_rank(fn):
    return torch.compile(fn, backend="vae_pp", options={"compiler": "eager"})


def assert_as_eager(run, fn, make_arguments):
    """The same values, and a write to any argument or result reaches the same others."""
    sides = []
    for call in (run, fn):
        torch.manual_seed(1)
        arguments = make_arguments()
        with torch.no_grad():
            sides.append([*arguments, *call(*arguments)])
    torch.testing.assert_close(*sides)
    for pair in zip(*sides, strict=True):
        for x in pair:
            x[(-1,) * x.ndim] += 100
        torch.testing.assert_close(*sides)


def check(fn, make_arguments=lambda: [ramp(2, 2, 6, 8)], **options):
    """On one real rank and on four simulated ones, where nothing may be gathered for an op."""
    outcomes = []

    def split(*arguments):
        outcomes.append(run_split(fn, *arguments, grid=(2, 2), **options))
        return outcomes[-1].result

    assert_as_eager(on_one_rank(fn), fn, make_arguments)
    assert_as_eager(split, fn, make_arguments)
    return outcomes[-1]


def workspace_across_a_break(x):
    room = torch.cat([x, x]).sin()
    half = room[2:]
    graph_break()
    half.mul_(3)
    return [room.cos()]


def view_of_the_input_across_a_break(x):
    rows = x[:, :, 1:-1]
    graph_break()
    rows.add_(1)
    return [x.cos(), rows]


def overlapping_results(x):
    y = x.sin()
    return y[:, :, :4], y[:, :, 2:].mT, y[0, 1, 3]


def expanded_result(x):
    return [x.sin()[:, :1].expand(-1, 3, -1, -1)]


def reinterpreted_results(x):
    y = x.sin()
    return y, y.view(torch.int32)[..., :1], torch.view_as_complex(y.view(2, 2, 6, 4, 2)).conj()


def equal_results_that_share_nothing(x):
    y = x.flip(2)
    return y, y.clone(), y.movedim(1, -1).reshape(-1, 2), x.movedim(1, -1).reshape(-1, 2)


def slice_that_a_later_reshape_copies(x):
    y = x.sin()[..., 1:]
    graph_break()
    y.flatten(2).add_(1)
    return [y.cos()]


@pytest.mark.parametrize(
    "fn",
    [
        workspace_across_a_break,
        view_of_the_input_across_a_break,
        overlapping_results,
        expanded_result,
        reinterpreted_results,
        equal_results_that_share_nothing,
        slice_that_a_later_reshape_copies,
    ],
)
def test_results_share_as_on_one_device(fn):
    check(fn)


def test_one_channel_keeps_its_memory_format_through_a_resize():
    narrow, widen = weight(1, 2, 3, 3), weight(2, 1, 3, 3)

    def fn(x):
        y = F.conv2d(F.interpolate(F.conv2d(x, narrow), scale_factor=2), widen)
        return y, y.contiguous(memory_format=torch.channels_last)

    check(fn, lambda: [ramp(1, 2, 6, 8).contiguous(memory_format=torch.channels_last)])


def test_results_that_share_are_gathered_once():
    def fn(x):
        return (y := x.sin()), *y.chunk(2, 1), x[1:]

    alone = run_split(torch.sin, ramp(2, 2, 6, 8), grid=(2, 2))
    assert check(fn).plan.bytes_received == alone.plan.bytes_received


def write_second_and_read_both(a, b):
    b.mul_(3)
    return F.avg_pool2d(a, 3, 1, 1), b + 1


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x, x[1:]),
        lambda x: (x[:, :, 1:-1], x),
        lambda x: (x[:, :, :4], x[:, :, 2:]),
        lambda x: (x[..., 2:], x[:, :, 1:]),
        lambda x: (x[..., ::2], x[..., 1::2]),
        lambda x: (x, x.mT),
        lambda x: (x[:, :1].expand(-1, 3, -1, -1), x),
        lambda x: (x, torch.from_numpy(np.asarray(x)[1:])),
    ],
    ids=["part", "whole", "rows", "corner", "interleaved", "turned", "expanded", "numpy"],
)
def test_a_write_to_one_argument_reaches_another_that_shares_its_memory(views):
    outcome = check(write_second_and_read_both, lambda: views(ramp(2, 2, 6, 8)))
    assert outcome.nodes("avg_pool2d")[0]["layouts"] != ["whole"]


def test_arguments_of_two_dtypes_share():
    def fn(x, bits):
        bits.bitwise_and_(2**63 - 1)  # Clears the sign.
        return [x + 1]

    check(fn, lambda: (x := ramp(2, 2, 6, 8), x[1:].view(torch.int64)))


def test_an_expanded_argument_is_written_through_one_of_its_copies():
    def fn(x):
        x[:, 1].mul_(3)
        return [x + 1]

    check(fn, lambda: [ramp(2, 1, 6, 8).expand(-1, 3, -1, -1)], on_unsupported="gather")


def test_a_later_call_with_other_sharing_gets_its_own_program():
    compiled = on_one_rank(write_second_and_read_both)
    for first, second in ((0, 2), (0, 1), (1, 0), (0, 2)):

        def make_arguments(first=first, second=second):
            x = ramp(4, 2, 6, 8)
            return x[first : first + 2], x[second : second + 2]

        assert_as_eager(compiled, write_second_and_read_both, make_arguments)


VIEWS = {
    "reshape that copies": lambda x: x.movedim(1, -1).reshape(-1, 2),
    "reshape that views": lambda x: x.reshape(4, 6, 8),
    "contiguous that copies": lambda x: x.mT.contiguous(),
    "contiguous that views": lambda x: x.contiguous(),
    "to that copies": lambda x: x.to(torch.float32),
    "to that views": lambda x: x.to(torch.float64),
    "idle dropout": lambda x: F.dropout(x, 0.5, training=False),
    "out": lambda x: torch.mul(x, 2, out=x),
    "dtype": lambda x: x.view(torch.int64)[:, 1:].view(torch.float64),
    "complex": lambda x: torch.view_as_complex(x.view(2, 2, 6, 4, 2)),
    "as_strided": lambda x: x.as_strided((2, 2, 5, 7), x.stride(), 9),
}
#: These are exact, but need the whole tensor.
GATHERED_VIEWS = {
    "conjugate": lambda x: torch.view_as_complex(x.view(2, 2, 6, 4, 2)).conj().imag,
    "one copy of an expanded tensor": lambda x: x[:, :1].expand(-1, 3, -1, -1)[:, 1],
    "overlapping windows": lambda x: x.unfold(1, 2, 1).unfold(2, 3, 1)[..., 1],
    "as_strided diagonal": lambda x: x.as_strided((4, 6), (48, 9)),
}


@pytest.mark.parametrize("name", [*VIEWS, *GATHERED_VIEWS])
def test_a_write_reaches_the_source_only_through_a_view(name):
    take = (VIEWS | GATHERED_VIEWS)[name]

    def fn(x):
        y = x.sin()
        return take(y).add_(1) * 2, y.cos(), take(x).add_(1) * 2

    check(fn, on_unsupported="error" if name in VIEWS else "gather")


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x.data,
        lambda x: +x,
        lambda x: x.mT.ravel(),
        lambda x: x.conj_physical(),
        lambda x: x.unsafe_chunk(2, 1)[1],
        lambda x: torch.einsum("abcd->badc", x),
        lambda x: torch.broadcast_tensors(x, x[:1])[0],
        lambda x: torch.cat([x]),
        lambda x: F.channel_shuffle(x, 1),
        lambda x: F.pad(x, (-1, 0)),
        lambda x: F.interpolate(x, x.shape[2:]),
    ],
)
def test_an_op_with_nothing_to_do_copies_only_if_eager_does(take):
    def fn(x):
        return take(x).add_(1), x.cos()

    assert_as_eager(on_one_rank(fn), fn, lambda: [ramp(2, 2, 6, 8)])


@pytest.mark.parametrize(
    "update",
    [
        lambda x: x.mul_(3),
        lambda x: F.silu(x, inplace=True),
        lambda x: torch._foreach_mul_([x], 3),
        lambda x: x.put_(torch.arange(9), x.new_ones(9), accumulate=True),
    ],
)
def test_an_update_of_overlapping_windows_is_refused(update):
    x = ramp(2, 2, 6, 8)
    before = x.clone()
    with pytest.raises(fxvae.CaptureError, match="repeated in memory"):
        on_one_rank(lambda x: update(x.unfold(2, 3, 1)))(x)
    assert x.equal(before)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.unfold(2, 3, 2).fill_(2),
        lambda x: x.unfold(2, 3, 2).clamp_(-0.5, 0.5),
        lambda x: x.unfold(2, 3, 2).relu_(),
        lambda x: x.unfold(2, 3, 2).round_(),
        lambda x: x.unfold(2, 3, 2).fmod_(0.3),
        lambda x: x.unfold(2, 3, 2).tril_(),
        lambda x: x.unfold(2, 3, 2).normal_(),
        lambda x: torch._foreach_abs_([x.unfold(2, 3, 2)])[0],
        lambda x: x.as_strided((3, 2), (2, 3)).mul_(3),  # Interleaved, and no element is repeated.
    ],
)
def test_a_write_to_windows_works_where_its_result_is_defined(write):
    def fn(x):
        return write(x) * 2, x.cos()

    assert_as_eager(on_one_rank(fn), fn, lambda: [ramp(2, 2, 6, 8)])


@pytest.mark.parametrize(
    "write",
    [
        lambda x, place: x.masked_fill_(torch.arange(3) == place, 7),
        lambda x, place: x.index_fill_(-1, place, 7),
        lambda x, place: x.__setitem__((..., place), 7),
    ],
)
@pytest.mark.parametrize(
    "repeat", [lambda x: x.unfold(2, 3, 1), lambda x: x[..., None].expand(-1, -1, -1, -1, 3)]
)
@pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors is deprecated")
def test_a_write_to_one_repeat_of_an_element_reaches_all(write, repeat):
    def fn(x):
        write(repeat(x[:1]), torch.tensor([0]))
        write(repeat(x[1:]), torch.tensor([2]))
        return [x.cos()]

    def make_arguments():
        x = ramp(2, 2, 6, 8)
        x[0, 0, 2] = x[1, 0, 3] = torch.nan  # Only some of its repeats are overwritten.
        return [x]

    check(fn, make_arguments, on_unsupported="gather")


def test_gradients_flow_through_results_and_arguments_that_share():
    w = weight(2, 2, 3, 3).requires_grad_()

    def fn(room, half):
        half.mul_(3)
        y = F.conv2d(room, w, padding=1)
        return y[:, :1], y[:, :, 1:], y.detach(), room[:1]

    def gradients(run):
        room = leaf * 2
        results = run(room, room[1:])
        loss = sum(y.sin().sum() for y in (*results, room))
        return [y.requires_grad for y in results], torch.autograd.grad(loss, (leaf, w))

    leaf = ramp(2, 2, 6, 8).requires_grad_()
    split = gradients(lambda *args: fxvae.simulate(fn, *args, world_size=3))
    torch.testing.assert_close(split, gradients(fn))


def test_every_box_of_a_tensor_is_taken_by_slices():
    rng, dense = random.Random(0), torch.arange(360).view(3, 4, 5, 6)
    for order in itertools.permutations(range(4)):
        box = tuple(slice(rng.randrange(2), None, rng.randint(1, 3)) for _ in order)
        view = dense[box].permute(order)[:, None].expand(-1, 2, -1, -1, -1)
        assert by_slicing(dense, Strided.of(view)).equal(view)
