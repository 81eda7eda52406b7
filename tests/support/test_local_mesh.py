"""Exchanges between the CPU ranks of one machine, by themselves and in a call."""

import os
import signal
import time
from contextlib import nullcontext
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import fxvae
from fxvae.support import local_mesh
from fxvae.support._torch.distributed import backend_of, collectives_started
from tests.models.decoder import Decoder, latent, within
from tests.ranks import on_ranks
from tests.splitting import relative_error

#: More than a socket holds, so that both ranks must send and receive at once.
LARGE = 3_000_000


def connected():
    def share(value):
        dist.all_gather_object(values := [None] * group.size(), value, group)
        return values

    local_mesh.connect_mesh(group := dist.new_group(), share)
    return group, local_mesh.mesh_of(group)


def gather(group, size=1):
    x = torch.full([size], float(group.rank()))
    return local_mesh.all_gather(x, group.size(), group.group_name)


def _exchange():
    def count(source, target):
        return [[8, LARGE, 0], [LARGE + 1, 8, 3], [0, 0, 8]][source][target]

    def part(source, target):
        return torch.arange(count(source, target), dtype=torch.float64) + 3 * source + target

    sockets = len(psutil.Process().net_connections("unix"))
    (group, mesh), rank = connected(), dist.get_rank()
    sent = [part(rank, other) for other in range(3)]
    expected = [part(other, rank) for other in range(3)]
    counts = [list(map(len, parts)) for parts in (expected, sent)]
    with mesh.carrying(60):
        received = local_mesh.all_to_all(torch.cat(sent), *counts, group.group_name)
        assert torch.equal(received, torch.cat(expected))
        assert gather(group, 2).tolist() == [0, 0, 1, 1, 2, 2]
    assert mesh.started == 2
    dist.destroy_process_group(group)
    assert len(psutil.Process().net_connections("unix")) == sockets


def _stay_on_gloo():
    """Where a rank cannot reach another, or finds another user there."""
    refused = mock.patch("socket.socket.connect", side_effect=ConnectionRefusedError)
    for obstacle in refused, mock.patch("os.geteuid", return_value=os.geteuid() + 1):
        with obstacle if dist.get_rank() == 1 else nullcontext():
            assert connected()[1] is None


def _wait_in_vain():
    """Rank 0 stays away. Rank 2 gives up on it, and that ends the wait of rank 1 for rank 2."""
    (group, mesh), rank = connected(), dist.get_rank()
    if rank:
        receives = [int(other == {1: 2, 2: 0}[rank]) for other in range(3)]
        expected = pytest.raises(dist.DistError, match="closed" if rank == 1 else "silent")
        with within(30), mesh.carrying(60 if rank == 1 else 0.2), expected:
            local_mesh.all_to_all(torch.zeros(0), receives, [0, 0, 0], group.group_name)
    dist.barrier()


def _all_cases():
    _exchange()
    _stay_on_gloo()
    _wait_in_vain()


def test_values_refusals_and_timeouts():
    on_ranks(3, _all_cases)


def _be_interrupted_and_then_die():
    group, mesh = connected()
    with mesh.carrying(120):
        if dist.get_rank() == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(KeyboardInterrupt):
                gather(group, LARGE)
            dist.barrier()
        else:
            dist.barrier()
            assert torch.equal(gather(group, LARGE), torch.arange(2.0).repeat_interleave(LARGE))
        assert gather(group).tolist() == [0, 1]
        if dist.get_rank() == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with within(30), pytest.raises(dist.DistError, match="rank 1"):
            gather(group)


def test_ctrl_c_loses_no_bytes_and_a_death_ends_the_wait():
    on_ranks(2, _be_interrupted_and_then_die, may_die=[1])


def _decode_and_fail():
    model, z, group = Decoder().float(), latent().float(), dist.group.WORLD
    decode, gloo = torch.compile(model.decode, backend="vae_pp"), backend_of(group, z.device)
    decode(z)
    mesh, before = local_mesh.mesh_of(group), collectives_started(gloo)
    exchanges, exchange = mesh.started, mesh.exchange

    def fail_at_the_second(*args):
        if mesh.started == exchanges + 1 and dist.get_rank() == 1:
            del mesh.exchange
            raise ValueError("a bug")
        exchange(*args)

    mesh.exchange = fail_at_the_second
    with pytest.raises(ValueError if dist.get_rank() else fxvae.RankFailedError, match="a bug"):
        decode(z)
    assert relative_error(decode(z), model.decode(z)) < 1e-5
    assert mesh.started == 3 * exchanges, (mesh.started, exchanges)
    assert collectives_started(gloo) == before


def test_a_default_call_goes_over_the_mesh_and_survives_an_error():
    on_ranks(2, _decode_and_fail)
