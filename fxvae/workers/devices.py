"""Reads the option ``devices``."""

from __future__ import annotations

from typing import Any

import torch

from fxvae.errors import OptionError
from fxvae.support.messages import counted
from fxvae.support.once import warn_once

_KINDS = ("cpu", "cuda", "npu")


def chosen_devices(given: Any, home: torch.device) -> list[torch.device]:
    """Return a device for each rank. The first is this process's: ``home``, if that is listed."""
    devices = _accelerators() if given == "all" else list(map(_device, given))
    if len({device.type for device in devices}) > 1:
        raise OptionError(f"devices={given!r} mixes types of device. All must be of one type.")
    if devices[0].type != "cpu" and len(set(devices)) < len(devices):
        raise OptionError(f"devices={given!r} names a device twice. Each rank needs its own.")
    return sorted(devices, key=lambda device: device != home)


def _accelerators() -> list[torch.device]:
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is not None and found.type in _KINDS:
        return [torch.device(found.type, i) for i in range(torch.accelerator.device_count())]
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
    if device.type == "cpu":
        return torch.device("cpu")
    device = torch.device(device.type, device.index or 0)
    if device.index >= (count := torch.get_device_module(device).device_count()):
        found = counted(count, f"{device.type} device")
        raise OptionError(f"devices names {device}, but torch finds {found}.")
    return device
