"""The state of the generators that a graph on one device may draw from."""

from __future__ import annotations

import torch
from torch import Tensor


def random_state(device: torch.device) -> tuple[Tensor, ...]:
    if device.type in ("cpu", "meta"):
        return (torch.get_rng_state(),)
    return torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: tuple[Tensor, ...]) -> None:
    torch.set_rng_state(state[0])
    if len(state) > 1:
        torch.get_device_module(device).set_rng_state(state[1], device)
