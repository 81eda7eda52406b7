"""How a follower reports an error, and which error the leader then raises."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from fxvae import errors
from fxvae.errors import MissingRankError, RankFailedError
from fxvae.runtime.sync.failures import failure_of, rank_failure, who_failed
from fxvae.runtime.sync.recovery import is_lost_connection


def error_reply(error: BaseException) -> dict[str, Any]:
    return {
        **failure_of(error),
        "is_echo": is_echo(error),
        "has_lost_group": has_lost_group(error),
    }


def is_echo(error: BaseException) -> bool:
    """Whether an error only says that something happened on another rank."""
    return isinstance(error, MissingRankError | RankFailedError)


def has_lost_group(error: BaseException) -> bool:
    return any(map(is_lost_connection, _causes(error)))


def error_of(failed: Mapping[int, Any], own: Exception | None, is_everyone: bool) -> Exception:
    """Choose the caller's error, given the followers' that ``failed`` and the leader's ``own``.

    ``is_everyone`` says that all ranks that computed have failed.
    """
    causes = {rank: reply for rank, reply in failed.items() if not reply["is_echo"]}
    if own and not (causes and is_echo(own)):
        return own
    causes = causes or dict(failed)
    said = {rank: reply["failure"] for rank, reply in causes.items()}
    name, _, message = next(iter(said.values())).partition(": ")
    is_unanimous = is_everyone and len(causes) == len(failed) and len(set(said.values())) == 1
    if is_unanimous and name in vars(errors) and name != errors.MemoryLimitError.__name__:
        error: Exception = vars(errors)[name](message)  # Such as the refusal of a stream's piece.
        return error
    return rank_failure(causes.values(), who_failed(said))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
