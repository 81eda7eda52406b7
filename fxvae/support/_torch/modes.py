"""The torch function modes of a thread, such as the one behind ``torch.set_default_device``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import overrides


def function_modes() -> list[Any]:
    return list(overrides._get_current_function_mode_stack())


@contextmanager
def in_function_modes(modes: Sequence[Any]) -> Iterator[None]:
    """Put modes on this thread's stack that another thread has entered."""
    with ExitStack() as undo:
        for mode in modes:
            overrides._push_mode(mode)
            undo.callback(overrides._pop_mode)
        yield


@contextmanager
def without_function_modes() -> Iterator[None]:
    """Take all modes off this thread's stack. A graph that was traced under them has their ops."""
    with ExitStack() as undo:
        for _ in function_modes():
            undo.callback(overrides._push_mode, overrides._pop_mode())
        yield
