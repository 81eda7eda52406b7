"""Prints results on stdout, and progress, warnings and errors on stderr.

Only the first rank prints, except that any rank may report an error.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Protocol

import click
from click.core import ParameterSource

from fxvae.errors import FxvaeError


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def is_given(parameter: str) -> bool:
    """Whether the command line has the flag for one of the command's parameters."""
    return click.get_current_context().get_parameter_source(parameter) != ParameterSource.DEFAULT


def report(label: str, text: object) -> None:
    if is_first_rank():
        click.echo(f"{label:<11}{text}")


def error(message: str) -> None:
    click.echo(f"fxvae: error: {_one_line(message)}", err=True)


def describe(failure: BaseException) -> str:
    """Return the cause of a failure in one line. FXVAE_TRACEBACK=1 also prints where it arose."""
    if os.environ.get("FXVAE_TRACEBACK") == "1":
        traceback.print_exception(failure)
    if isinstance(failure, FxvaeError):
        return _one_line(str(failure))
    headline = next(iter(str(failure).strip().splitlines()), "")
    if isinstance(failure, MemoryError) or re.search("out of memory|allocate memory", headline):
        return "Out of memory. Use a smaller --size, fewer --frames, or a --memory-limit."
    return f"{type(failure).__name__}: {headline} (FXVAE_TRACEBACK=1 shows where.)"


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning as one line, and keep the logs of diffusers out of the way."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if is_first_rank():
            click.echo(f"fxvae: warning: {_one_line(str(message))}", file=sys.stderr)

    os.environ.setdefault("DIFFUSERS_VERBOSITY", "critical")
    with warnings.catch_warnings():
        warnings.showwarning = show
        # These are addressed to the authors of libraries.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", module="huggingface_hub")
        yield


class Stage(Protocol):
    """Names the stage in hand, and may say what fraction of it is done."""

    def __call__(self, name: str, fraction: float | None = None, /) -> None: ...


@contextlib.contextmanager
def progress() -> Iterator[Stage]:
    """Show the stages of a block: on a terminal with a bar and a clock, and else line by line."""
    if not is_first_rank():
        yield lambda *_: None
    elif not sys.stderr.isatty():
        yield _line_by_line()
    else:
        with _on_a_terminal() as stage:
            yield stage


def _line_by_line() -> Stage:
    measured: set[str] = set()

    def stage(name: str, fraction: float | None = None) -> None:
        if name not in measured:
            click.echo(f"{name} ...", err=True)
        if fraction is not None:
            measured.add(name)

    return stage


@contextlib.contextmanager
def _on_a_terminal() -> Iterator[Stage]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    terminal = Console(stderr=True)
    name = TextColumn("{task.description:<20}", markup=False)
    columns = name, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    redirect = sys.stdout.isatty()
    with Progress(*columns, console=terminal, transient=True, redirect_stdout=redirect) as bar:
        terminal.show_cursor()  # A rank that is killed could not bring it back.
        task = bar.add_task("", total=None)

        def stage(name: str, fraction: float | None = None) -> None:
            total = None if fraction is None else 1  # None leaves the bar as it is.
            bar.update(task, description=name, total=total, completed=fraction)

        yield stage


def extent(sizes: Sequence[int]) -> str:
    """Format ([frames,] height, width) as the flags write it."""
    *frames, height, width = sizes
    return ", ".join([f"{width}x{height}", *(f"{n} frames" for n in frames if n > 1)])


def _one_line(text: str) -> str:
    return " ".join(text.split())
