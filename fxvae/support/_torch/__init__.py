"""Every use of a private torch name, so that a new torch release breaks one folder.

Any release may be installed, as serving frameworks pin their own. One that is newer than those
tested gets a warning, and one that lacks a name used here gets an error that says so.
"""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fxvae.errors import FxvaeError, FxvaeWarning

#: The first and the last minor release that `make test-torch` runs.
_OLDEST, _NEWEST = (2, 10), (2, 14)
_TESTED = "fxvae is tested on torch {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)


@contextmanager
def explaining_missing_names() -> Iterator[None]:
    """Turn a failed look-up in this folder into an error that blames the release of torch."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        *_, asking = (frame for frame in frames if frame.f_code.co_name != "__getattr__")
        if not asking.f_globals.get("__name__", "").startswith(f"{__name__}."):
            raise
        raise FxvaeError(
            f"torch {torch.__version__} lacks a private name that fxvae needs: {error}. "
            f"{_TESTED}. Install one of those, or upgrade fxvae."
        ) from error


if tuple(map(int, torch.__version__.split(".")[:2])) > _NEWEST:
    warnings.warn(
        f"{_TESTED}, and this is {torch.__version__}. Compare a first result with one device's, "
        "as `fxvae decode --check` does.",
        FxvaeWarning,
        stacklevel=1,
    )
