"""Joins the process group that a launcher such as torchrun describes in the environment."""

from __future__ import annotations

import atexit
import os
import sys

import torch
import torch.distributed as dist

from fxvae.errors import GroupError


def ensure_group(device: torch.device) -> None:
    """Start the default group if this is one of several ranks and there is none yet.

    ``device`` is where the weights are. If that is the CPU, they may yet move to an accelerator.
    """
    if os.environ.get("WORLD_SIZE", "1") in ("", "0", "1") or dist.is_initialized():
        return
    try:
        dist.init_process_group(backends_for(_claim_accelerator(device)))
    except (RuntimeError, ValueError) as error:
        raise GroupError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the process group did not start: "
            f"{error}\nLaunch with torchrun, or call torch.distributed.init_process_group() first."
        ) from error
    atexit.register(_leave)


def backends_for(accelerator: str | None) -> str:
    """Return the backends of a process group whose ranks have this type of device."""
    if accelerator in (None, "cpu"):
        return "cpu:gloo"
    if accelerator == "npu":  # Torchair takes any group with a CPU backend for a CPU group.
        return "hccl"
    return f"cpu:gloo,{accelerator}:{dist.get_default_backend_for_device(accelerator)}"


def _claim_accelerator(device: torch.device) -> str | None:
    """Make this rank's accelerator the current one, which ``.to("cuda")`` then means."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        return None
    local = int(os.environ.get("LOCAL_RANK", 0))
    if device.type == accelerator.type:
        torch.accelerator.set_device_index(device.index)
    elif torch.accelerator.current_device_index() == 0 and local < torch.accelerator.device_count():
        torch.accelerator.set_device_index(local)
    return accelerator.type


def _leave() -> None:
    # After an uncaught error, a clean shutdown could wait for a rank that is gone.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
