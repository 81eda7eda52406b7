"""Asking whether, and how, a call was split."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fxvae.plan.steps import Plan
from fxvae.report import Explanation

_open: ContextVar[tuple[list[Plan], ...]] = ContextVar("observations", default=())


class Observation:
    """What the ``vae_pp`` backend ran inside one :func:`observe` block."""

    def __init__(self) -> None:
        self._plans: list[Plan] = []

    @property
    def was_split(self) -> bool:
        """Whether several ranks shared the work on some tensor."""
        steps = (step for plan in self._plans for step in plan.steps)
        return any(not layout.is_whole for step in steps for layout in step.layouts)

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
    observation = Observation()
    token = _open.set((*_open.get(), observation._plans))
    try:
        yield observation
    finally:
        _open.reset(token)


def record(plan: Plan) -> None:
    for plans in _open.get():
        plans.append(plan)
