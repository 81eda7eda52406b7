"""Lets the user ask whether a call was split and how, and follow its progress."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from fxvae.cost.work import unsplit_work
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.errors import InputError
from fxvae.report.explanation import Explanation
from fxvae.report.summary import is_mostly_split, is_split
from fxvae.runtime import progress
from fxvae.support._torch import frames
from fxvae.support.once import warn_once

_open: ContextVar[tuple[Observation, ...]] = ContextVar("observations", default=())


class Observation:
    """What the ``vae_pp`` backend ran inside one :func:`observe` block."""

    def __init__(self) -> None:
        self._plans: list[PartitionedProgram] = []
        self._remarks: list[str] = []
        self._ran_outside = False

    @property
    def was_split(self) -> bool:
        """Whether several ranks shared the work.

        It is false if most of the work of the graphs was done whole, or if layers are known to
        have run outside any graph.
        """
        graphs = [(is_split(p.plan), unsplit_work(p.plan.program)) for p in self._plans]
        return is_mostly_split(graphs) and not self._ran_outside

    @property
    def explanation(self) -> Explanation | None:
        """The plans of the graphs that ran. None if none ran."""
        return Explanation(tuple(self._plans), self._remarks) if self._plans else None


@contextmanager
def observe(on_progress: Callable[[float], object] | None = None) -> Iterator[Observation]:
    """Record how the calls that this thread makes inside the block are split.

    Args:
        on_progress: Is called with the fraction of each call that is done: as it begins, between
            its chunks or bands, and with 1 at its end. An exception that it raises cancels the call
            on all ranks, and reaches the caller. Any of the ranks may have one.

    Example:
        >>> with fxvae.observe() as seen:
        ...     image = vae.decode(latents).sample
        >>> assert seen.was_split
    """
    if not (on_progress is None or callable(on_progress)):
        raise InputError(f"on_progress={on_progress!r} is not valid. Pass a function of a float.")
    listeners = [*progress.listeners.get(), *([] if on_progress is None else [on_progress])]
    frames.watch()
    generators = frames.refused_generators()
    with observing(Observation()) as observation, progress.setting(progress.listeners, listeners):
        yield observation
    # No backend hears of a generator function that is compiled, so only this block can tell.
    is_unexplained = not observation._plans and not observation._ran_outside
    if is_unexplained and frames.refused_generators() > generators:
        warn_once(
            "generator",
            "A generator ran unsplit, as torch.compile does not compile one. Compile the function "
            "that it calls for each item, or use fxvae.parallelize(model, methods=...), which "
            "splits a generator method.",
        )


@contextmanager
def observing(observation: Observation) -> Iterator[Observation]:
    """Add the calls inside the block to those that ``observation`` has seen."""
    token = _open.set((*_open.get(), observation))
    try:
        yield observation
    finally:
        _open.reset(token)


def plans_of(observation: Observation) -> Sequence[PartitionedProgram]:
    """Return the plan of each graph and chunk that has run, in order."""
    return observation._plans


def report_progress(done: int, total: int) -> None:
    """Say that ``done`` of a run's ``total`` steps have been launched. Raise if it is cancelled.

    All ranks must call this alike, between two steps, and under a controller between two requests.
    """
    if 0 < done < total and (reach := progress.checkpoint.get()):
        reach(done, total)


def record(planned: PartitionedProgram) -> None:
    for observation in dict.fromkeys(_open.get()):
        observation._plans.append(planned)


def remark(lines: Sequence[str]) -> None:
    """Add lines to the notes of the explanation."""
    for observation in _open.get():
        observation._remarks += (line for line in lines if line not in observation._remarks)


def record_unsplit() -> None:
    """Note that a function or some of its layers ran outside any graph."""
    for observation in _open.get():
        observation._ran_outside = True
