"""Be one rank of a job on the stand-in's NPUs, and see what has been asked of CANN."""

import contextlib
import ctypes
import json
from unittest import mock

import torch
import torch.distributed as dist

from fxvae.runtime.sync import devices
from fxvae.runtime.sync.store_exchange import StoreAllGather

NPU = torch.device("npu", 0)


def count(name):
    """Read one of the counters in runtime.c."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libascendcl.so"), f"standin_{name}").value


def graphs_in(log):
    """Read the file that ``engine.LOG`` names."""
    return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []


@contextlib.contextmanager
def as_rank(rank, size, backend="hccl"):
    """Be one rank of a group whose other ranks do not exist. Yields the group's name."""
    store = dist.HashStore()
    torch.npu.set_device(NPU)
    dist.init_process_group(backend, rank=rank, world_size=size, store=store)
    if rank:  # What the first rank publishes, so that the others can open the communicator.
        prefix = "0//npu//"
        store.set(prefix + "0", bytes(4108))
        store.set(prefix + "version_key", "")
    try:
        yield dist.group.WORLD.group_name
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def one_of(size, rank=3):
    """Likewise, but the others say at once what this one says, so that it can make calls."""
    with (
        as_rank(rank, size),
        mock.patch.object(StoreAllGather, "_keys", lambda _, kind: [f"{kind}/{rank}"] * size),
        mock.patch.object(devices, "identity_of", return_value=""),
    ):
        yield
