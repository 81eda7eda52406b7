"""Lets users register rules for their own ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from fxvae.capture.decompositions import OVERRIDES
from fxvae.errors import InputError
from fxvae.partition.registry import op_key, rule
from fxvae.partition.rules.custom import run_locally
from fxvae.support._torch.dispatch import OpOverload, OpOverloadPacket, custom_op_overload

F = TypeVar("F", bound=Callable[..., Any])


def register_rule(op: Any) -> Callable[[F], F]:
    """Return a decorator that registers a rule for splitting ``op``.

    The rule gets the op's arguments, whose tensors have their global shapes and no data. If it
    returns a :class:`Local`, the op itself runs on each shard. If it returns the op's result,
    computed with other torch ops, those ops are split in its place. Register before the first call.

    Args:
        op: A ``torch.library.custom_op``, an op or an overload from ``torch.ops``, or a name such
            as ``"mylib::blur"``.

    Example:
        >>> @fxvae.register_rule("mylib::blur")
        ... def split_blur(x, radius):
        ...     return fxvae.Local(halo={-2: radius, -1: radius})
    """
    op = custom_op_overload(op)
    is_name = isinstance(op, str) and "::" in op
    if not is_name and not isinstance(op, OpOverload | OpOverloadPacket):
        raise InputError(
            f"register_rule needs an op from torch.ops or a name such as 'mylib::blur', not {op!r}."
            " A plain Python function needs no rule: the ops inside it are split."
        )

    def register(function: F) -> F:
        def expand(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if result is None:
                raise InputError(f"The rule for {op} must return fxvae.Local(...) or the result.")
            return result

        OVERRIDES[op_key(op)] = expand
        rule(op)(run_locally)
        return function

    return register
