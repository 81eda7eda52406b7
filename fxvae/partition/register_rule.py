"""Lets users register rules for their own ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from fxvae.capture.decompositions import OVERRIDES
from fxvae.errors import InputError
from fxvae.partition.context import RuleContext
from fxvae.partition.registry import op_key, rule
from fxvae.partition.rules.custom import Local, run_locally
from fxvae.partition.value import Value
from fxvae.support._torch.dispatch import OpOverload, OpOverloadPacket, custom_op_overload
from fxvae.support.trees import map_leaves

F = TypeVar("F", bound=Callable[..., Any])

#: The rules that users have registered, by the name of their op. Workers get them with the model.
USER_RULES: dict[str, Callable[..., Any]] = {}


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
    if not isinstance(op, OpOverload | OpOverloadPacket) and not (
        isinstance(op, str) and "::" in op
    ):
        raise InputError(
            f"register_rule needs an op from torch.ops or a name such as 'mylib::blur', not {op!r}."
            " A plain Python function needs no rule: the ops inside it are split."
        )

    def register(function: F) -> F:
        def expand(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if result is None:
                raise InputError(f"The rule for {op} must return fxvae.Local(...) or the result.")
            return NotImplemented if isinstance(result, Local) else result

        def split(call: RuleContext) -> Any:
            args, kwargs = map_leaves(_on_meta, call.given)
            return run_locally(call, function(*args, **kwargs))

        USER_RULES[op_key(op)] = function
        OVERRIDES[op_key(op)] = expand
        rule(op)(split)
        return function

    return register


def _on_meta(argument: Any) -> Any:
    return argument.type.on("meta").empty() if isinstance(argument, Value) else argument
