"""Saves, restores and shares the state of random number generators."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fxvae.support.buffers import tensor_of


def random_state(device: torch.device) -> tuple[Tensor, ...]:
    if device.type in ("cpu", "meta"):
        return (torch.get_rng_state(),)
    return torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: tuple[Tensor, ...]) -> None:
    torch.set_rng_state(state[0])
    if len(state) > 1:
        torch.get_device_module(device).set_rng_state(state[1], device)


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """Restore the random state after the block."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(device, state)


class Generators:
    """The default generators for a device, and any others that a graph holds."""

    def __init__(self, device: torch.device, others: Sequence[torch.Generator] = ()) -> None:
        self._device = device
        self._others = others

    def state(self) -> list[str]:
        """Return the state as text, to be sent to another rank."""
        states = (*(other.get_state() for other in self._others), *random_state(self._device))
        return [b64encode(state.numpy().tobytes()).decode() for state in states]

    @contextmanager
    def drawing_from(self, state: list[str]) -> Iterator[None]:
        """Inside the block, draw the same numbers as the rank whose state is ``state``.

        A rank that had the same state keeps the advanced one afterwards. Any other gets its own
        state back. Ranks thus stay as equal, or as independent, as the user seeded them.
        """
        own = self.state()
        self.set(state)
        try:
            yield
        finally:
            moved = zip(own, state, self.state(), strict=True)
            self.set([after if mine == first else mine for mine, first, after in moved])

    def set(self, state: list[str]) -> None:
        states = [tensor_of(b64decode(text)) for text in state]
        for other, own in zip(self._others, states, strict=False):
            other.set_state(own)
        set_random_state(self._device, tuple(states[len(self._others) :]))
