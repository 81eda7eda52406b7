"""Asking whether, and how, a call was split."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fxvae.pipeline import Partition
from fxvae.plan.steps import Rewrite
from fxvae.report import Explanation

_open: ContextVar[tuple[list[Partition], ...]] = ContextVar("observations", default=())


class Observation:
    """What the ``vae_pp`` backend ran inside one :func:`observe` block."""

    def __init__(self) -> None:
        self._plans: list[Partition] = []

    @property
    def was_split(self) -> bool:
        """Whether several ranks shared the work on some tensor."""
        steps = (step for each in self._plans for step in each.plan.steps)
        return any(
            step.rewrite is Rewrite.SHARED_OUT
            or not all(layout.is_whole for layout in step.layouts)
            for step in steps
        )

    @property
    def explanation(self) -> Explanation | None:
        """The plans of the graphs that ran. None if nothing went through the backend."""
        return Explanation(tuple(self._plans)) if self._plans else None


@contextmanager
def observe() -> Iterator[Observation]:
    """Record how the calls that this thread makes inside the block are split.

    ::

        with fxvae.observe() as seen:
            image = vae.decode(latents).sample
        assert seen.was_split
    """
    with observing(Observation()) as observation:
        yield observation


@contextmanager
def observing(observation: Observation) -> Iterator[Observation]:
    """Add the calls inside the block to those that ``observation`` has seen."""
    token = _open.set((*_open.get(), observation._plans))
    try:
        yield observation
    finally:
        _open.reset(token)


def record(planned: Partition) -> None:
    for plans in _open.get():
        plans.append(planned)
