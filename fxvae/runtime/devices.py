"""Chooses each rank's device, and starts the process group that goes with that type of device."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from fxvae.errors import GroupError, OptionError
from fxvae.support._torch.distributed import set_default_backend
from fxvae.support.messages import counted
from fxvae.support.once import warn_once
from fxvae.targets import require_device

_KINDS = ("cpu", "cuda", "npu")


def chosen_devices(given: Any, home: torch.device | None = None) -> list[torch.device]:
    """Read the option ``devices``. The first is this process's: ``home``, if that is listed."""
    devices = _accelerators() if given == "all" else list(map(_device, given))
    if len({device.type for device in devices}) > 1:
        raise OptionError(f"devices={given!r} mixes types of device. All must be of one type.")
    if devices[0].type != "cpu" and len(set(devices)) < len(devices):
        raise OptionError(f"devices={given!r} names a device twice. Each rank needs its own.")
    return sorted(devices, key=lambda device: device != home)


def choose(requested: str, ranks: int) -> str:
    """Read the flag ``--device``: return the type of device for that many ranks on this machine."""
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


def numbered(device_type: str, index: int) -> torch.device:
    """Return a device by its index. All ranks on the CPU have the same one."""
    return torch.device("cpu") if device_type == "cpu" else torch.device(device_type, index)


def claim(device_type: str, index: int) -> torch.device:
    """Make a device the current one of this process, and return it."""
    if device_type != "cpu":
        require_device(device_type)
        torch.get_device_module(device_type).set_device(index)
    return numbered(device_type, index)


def threads_each(ranks: int) -> int:
    """Return the threads of each of the ranks that this process starts, or is among."""
    threads = torch.get_num_threads()
    return threads if "OMP_NUM_THREADS" in os.environ else max(1, threads // ranks)


@contextmanager
def on_threads(count: int | None) -> Iterator[None]:
    """Run a block on a rank's share of the CPU's threads, which some kernels are built for."""
    with ExitStack() as undo:
        if count and count != torch.get_num_threads():
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        yield


def backends_for(accelerator: str | None) -> str:
    """Return the backends of a process group whose ranks have this type of device."""
    if accelerator in (None, "cpu"):
        return "cpu:gloo"
    if accelerator == "npu":  # In others' graphs, torchair takes a group with gloo for one of CPUs.
        return "hccl"
    return f"cpu:gloo,{accelerator}:{dist.get_default_backend_for_device(accelerator)}"


def start_group(accelerator: str | None, **keywords: Any) -> None:
    """Start the default group for ranks that have this type of device."""
    dist.init_process_group(backends := backends_for(accelerator), **keywords)
    set_default_backend(dist.group.WORLD, backends)


def ensure_group(device: torch.device) -> None:
    """Start the default group if a launcher has made this one of several ranks, and it has none.

    ``device`` is where the weights are. If that is the CPU, they may yet move to an accelerator.
    """
    if os.environ.get("WORLD_SIZE", "1") in ("", "0", "1") or dist.is_initialized():
        return
    try:
        start_group(_claim_accelerator(device))
    except (RuntimeError, ValueError) as error:
        raise GroupError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the process group did not start: "
            f"{error}\nLaunch with torchrun, or call torch.distributed.init_process_group() first."
        ) from error
    atexit.register(_leave)


def _accelerator() -> str | None:
    """Return the type of this machine's accelerators, if it has any."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found else None


def _accelerators() -> list[torch.device]:
    if (kind := _accelerator()) in _KINDS:
        return [numbered(kind, i) for i in range(torch.accelerator.device_count())]
    warn_once(
        "no accelerator",
        'devices="all" found no accelerator, so the CPU does all the work as one rank. To split '
        'it there, pass devices=["cpu", "cpu"].',
    )
    return [torch.device("cpu")]


def _device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f'{name!r} in devices is no device, such as "cuda:1": {error}') from None
    if device.type not in _KINDS:
        raise OptionError(f"{name!r} in devices is none of {', '.join(_KINDS)}.")
    device = numbered(device.type, device.index or 0)
    if device.type != "cpu" and device.index >= (count := _count(device.type)):
        found = counted(count, f"{device.type} device")
        raise OptionError(f"devices names {device}, but torch finds {found}.")
    return device


def _count(device_type: str) -> int:
    module = getattr(torch, device_type, None)
    return int(module.device_count()) if module else 0


def _claim_accelerator(device: torch.device) -> str | None:
    """Make this rank's accelerator the current one, which ``.to("cuda")`` then means."""
    if (kind := _accelerator()) in (None, "mps"):
        return None
    local = int(os.environ.get("LOCAL_RANK", 0))
    if device.type == kind:
        torch.accelerator.set_device_index(device.index)
    elif torch.accelerator.current_device_index() == 0 and local < torch.accelerator.device_count():
        torch.accelerator.set_device_index(local)
    return kind


def _leave() -> None:
    # After an uncaught error, a clean shutdown could wait for a rank that is gone.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
