"""The progress bar of tuning."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

#: Takes the stage that begins, and the fraction of all tuning that is done.
OnProgress = Callable[[str, float], object]


@contextmanager
def progress_bar(is_shown: bool) -> Iterator[OnProgress]:
    """Draw a bar on stderr, if that is a terminal or a notebook."""
    console = Console(stderr=True)
    is_shown &= console.is_terminal or console.is_jupyter
    columns = "{task.description:<44}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not is_shown,
        redirect_stdout=False,
        refresh_per_second=1,  # Drawing takes time from the calls that are being timed.
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda stage, fraction: bar.update(task, description=stage, completed=fraction)
