"""The largest sizes that a command takes. Past them it would run for hours, or out of memory."""

from __future__ import annotations

from fxvae.errors import InputError

#: For a command that holds the picture, and for one that only plans.
SIDE, PLANNED_SIDE = 32_768, 1_000_000
FRAMES = 20_000
#: Width times height times frames: 4K video of five minutes.
PIXELS = 2**36
RANKS = 256


def check_plan(what: str, width: int, height: int, frames: int, side: int = PLANNED_SIDE) -> None:
    """``what`` names the flags or the file that the size comes from."""
    if max(width, height) > side:
        raise InputError(f"{what}: {width}x{height} is past the limit of {side:,} pixels a side.")
    if frames > FRAMES:
        raise InputError(f"{what}: {frames:,} frames are past the limit of {FRAMES:,}.")


def check_size(what: str, width: int, height: int, frames: int) -> None:
    """Like :func:`check_plan`, for tensors that will be allocated."""
    check_plan(what, width, height, frames, SIDE)
    if width * height * frames > PIXELS:
        raise InputError(
            f"{what}: {frames:,} frames of {width}x{height} are past the limit of {PIXELS:,} "
            "pixels in all."
        )


def check_ranks(ranks: object) -> None:
    if isinstance(ranks, int) and ranks > RANKS:
        raise InputError(f"{ranks:,} ranks are past the limit of {RANKS}.")
