"""Warnings that a process gives once, however many shapes and recompiles it goes through."""

from __future__ import annotations

import warnings

from fxvae.errors import FxvaeWarning

#: The subjects that this process has warned of.
WARNED: set[str] = set()


def warn_once(subject: str, message: str, warned: set[str] = WARNED) -> None:
    if subject not in warned:
        warned.add(subject)
        warnings.warn(message, FxvaeWarning, stacklevel=2)
