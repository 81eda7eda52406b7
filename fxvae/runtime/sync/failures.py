"""Tells one rank of another's error, in plain data."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, TypedDict

import torch

from fxvae.errors import MemoryLimitError, RankFailedError
from fxvae.support.messages import listed
from fxvae.targets.target import RefusalError

_LONGEST = 2000
#: An error has this attribute if some rank will not make its call again, so that none may.
IS_FINAL = "_fxvae_is_final"
#: How the CPU's allocator and the libraries say it, which have no class for that.
_NO_MEMORY = re.compile(
    "can't allocate memory|bad_alloc|out of memory|ALLOC_FAILED|"
    "could not (create|execute) a primitive$"
)


class RankOutOfMemoryError(RankFailedError, torch.OutOfMemoryError):
    """Another rank ran out of memory. Code that catches that, to retry, does so on all ranks."""


class RankMemoryLimitError(RankFailedError, MemoryLimitError):
    """Another rank cannot meet ``memory_limit``. All ranks can retry with ``smallest``."""


class RankRefusalError(RankFailedError, RefusalError):
    """Another rank's compiler has refused its graph. All ranks can run theirs op by op."""


class Failure(TypedDict):
    #: The error's class and message.
    failure: str
    is_out_of_memory: bool
    is_refusal: bool
    #: That of a ``MemoryLimitError``.
    smallest: int | None


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return type(error) in (RuntimeError, torch.AcceleratorError) and bool(
        _NO_MEMORY.search(str(error))
    )


def lacks_memory(error: BaseException) -> bool:
    """Whether a call that has raised this might succeed under another ``memory_limit``."""
    return is_out_of_memory(error) or isinstance(error, MemoryLimitError)


def may_be_retried(error: BaseException) -> bool:
    return lacks_memory(error) or isinstance(error, RefusalError)


def failure_of(error: BaseException) -> Failure:
    return Failure(
        failure=f"{type(error).__name__}: {error}"[:_LONGEST],
        is_out_of_memory=is_out_of_memory(error),
        is_refusal=isinstance(error, RefusalError),
        smallest=error.smallest if isinstance(error, MemoryLimitError) else None,
    )


def rank_failure(failures: Collection[Any], message: str) -> RankFailedError:
    """Return the error for the other ranks. It can be retried if all ``failures`` can."""
    if failures and all(each["is_out_of_memory"] for each in failures):
        return RankOutOfMemoryError(message)
    if failures and all(each["is_refusal"] for each in failures):
        return RankRefusalError(message)
    if failures and all(each["smallest"] is not None for each in failures):
        return RankMemoryLimitError(message, max(each["smallest"] for each in failures))
    return RankFailedError(message)


def who_failed(causes: Mapping[int, str]) -> str:
    """Give each cause one line, with the ranks that it happened on."""
    lines = (f"{ranks.capitalize()} failed: {cause}" for cause, ranks in grouped(causes))
    return "\n".join(lines)


def grouped(values: Mapping[int, str]) -> list[tuple[str, str]]:
    """Return each distinct value, and name the ranks that have it."""
    return [
        (value, listed("rank", [rank for rank in values if values[rank] == value]))
        for value in dict.fromkeys(values.values())
    ]
