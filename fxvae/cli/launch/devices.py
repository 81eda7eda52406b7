"""Each rank's device, and the process group that goes with that kind of device."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from fxvae.errors import OptionError
from fxvae.support.messages import counted
from fxvae.targets import require_device

_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


def choose(requested: str, ranks: int) -> str:
    """Return the type of device for that many ranks on this machine."""
    if requested == "auto":
        return next((kind for kind in ("npu", "cuda") if _count(kind) >= ranks), "cpu")
    require_device(requested)
    if requested != "cpu" and (found := _count(requested)) < ranks:
        remedy = "fewer ranks, or --device cpu" if found else "--device cpu"
        raise OptionError(
            f"--device {requested} needs a device for each rank, and torch finds {found} for "
            f"{counted(ranks, 'rank')}. Use {remedy}."
        )
    return requested


def claim(device_type: str, index: int) -> torch.device:
    """Make a device the current one of this process."""
    if device_type == "cpu":
        return torch.device("cpu")
    require_device(device_type)
    torch.get_device_module(device_type).set_device(index)
    return torch.device(device_type, index)


@contextlib.contextmanager
def joined(
    device_type: str, timeout: timedelta, store: dist.Store | None = None
) -> Iterator[torch.device]:
    """Claim this rank's device, and join the group that the environment describes."""
    device = claim(device_type, int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group(
        _BACKENDS[device_type],
        store=store,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timeout,
    )
    yield device
    dist.destroy_process_group()  # Not after a failure, when it could wait for a lost rank.


def _count(device_type: str) -> int:
    module = getattr(torch, device_type, None)
    return int(module.device_count()) if module else 0
