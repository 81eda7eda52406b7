"""Buffers whose leftovers differ between ranks, and which of their elements are read."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxvae
from fxvae.runtime.sync.unread import find_unread
from tests.models.decoder import Decoder, assert_exact, assert_split_and_exact, latent, split
from tests.ranks import on_ranks


def _rows(room, z):
    room[:, :, 1:4] = z[:, :, :3]
    return room[:, :, :5] * 2


def _through_views(room, z):
    room.permute(0, 3, 1, 2).flatten(2)[:, 2].zero_()
    room[0, 1].fill_(z.sum())
    room[..., ::2, 1::3] = 5
    return F.pad(room, (1, 1, 0, -2), mode="replicate").exp()


def _by_index(room, z):
    room[:, :, torch.arange(0, 6, 2)] = z[:, :, :3]
    return torch.where(torch.arange(5) > 0, room, z).sin()


def _all_of_it(room, z):
    return room.copy_(z).sin()


def _by_adding(room, z):
    room[:, :, :2] += z[:, :, :2]
    room[:, :, 2:].index_put_((torch.tensor([0]),), z[:, :, 2:], accumulate=True)
    return room.sin()


def _as_copies(room, z):
    room[:, 0] = z[:, 0]
    return torch.cat([room.flip(-1), z]).sin()[:, :1], room[:, 1:, 2].roll(1, -1)


def _only_copied(room, z):
    room[:, 0] = z[:, 0]
    return torch.cat([room.flip(-1), z], 1)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (_rows, 40),
        (_through_views, 48),
        (_by_index, 36),
        (_all_of_it, 60),
        (_by_adding, 0),
        (_as_copies, 30),
        (_only_copied, 60),
    ],
)
def test_unread_elements_change_no_result_but_their_own_copies(function, count):
    room, z = torch.randn(1, 2, 6, 5), torch.randn(1, 2, 6, 5)
    with torch.no_grad(), fxvae.observe() as seen:
        split(function)(room.clone(), z)
    (planned,) = seen._plans
    program = planned.captured
    place = ["room" in node.name for node in program.inputs].index(True)
    unread = find_unread(program, place)
    assert (int(unread.mask.sum()) if unread else 0) == count
    if unread:

        def run(room):
            inputs = [room, z] if place == 0 else [z, room]
            return list(torch.fx.GraphModule(program.constants, program.graph)(*inputs))

        outputs = run(unread.blanked(room))
        unread.copy_into(outputs, room, sharded=())
        torch.testing.assert_close(outputs, run(room), rtol=0, atol=0)


@torch.compiler.disable
def _allocate():
    return torch.full((1, 4, 11, 7), [torch.nan, 7.0][dist.get_rank()])


class _WithWorkspace(Decoder):
    def __init__(self):
        super().__init__()
        self.register_buffer("room", _allocate())

    def decode(self, z):
        self.room[:, :, :9] = z
        return super().decode(self.room[:, :, :9])


def _fill_buffers():
    torch.manual_seed(0)
    conv, z, rank = nn.Conv2d(4, 4, 3, padding=1), latent(), dist.get_rank()

    def in_one_graph(z):
        room = _allocate()
        room[:, :, 1:10], room[:, :, 0], room[:, :, 10] = z, z[:, :, 0], z[:, :, 8]
        return conv(room)

    def in_three_graphs(z, last):
        room = _allocate()
        room[:, :, 1:10] = conv(z)
        torch._dynamo.graph_break()
        room = room.flip(-1)
        bottom = room[:, :, 10]  # A view, which is no output of its own.
        room[:, :, 0] = 1
        torch._dynamo.graph_break()
        bottom[..., :last] = 2
        return conv(room)

    for inputs in ("check", "trust"):
        torch.manual_seed(rank)  # So that "trust" compares too.
        for _ in range(2):
            assert_split_and_exact(split(in_one_graph, inputs=inputs), in_one_graph(z), z)
    assert_split_and_exact(split(in_three_graphs), in_three_graphs(z, 7), z, 7)
    with pytest.raises(fxvae.MismatchError, match="values of"):  # One column stays unwritten.
        split(in_three_graphs)(z, 6)
    with pytest.raises(fxvae.MismatchError, match="values of"):
        split(in_one_graph)(z + rank)

    model, reference = _WithWorkspace(), _WithWorkspace()
    for each in (z, -z):
        assert_exact(split(model.decode)(each), reference.decode(each))
    torch.testing.assert_close(model.room, reference.room, equal_nan=True)


def test_leftovers_may_differ_unless_some_graph_reads_them():
    on_ranks(2, _fill_buffers, seconds=240)
