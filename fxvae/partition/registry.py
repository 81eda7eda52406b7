"""The table that maps each op to its sharding rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from fxvae.partition.context import RuleContext
from fxvae.partition.value import RuleResult
from fxvae.support._torch.dispatch import OpOverload, OpOverloadPacket, schema_of

F = TypeVar("F", bound=Callable[[RuleContext], RuleResult])


class Rule(NamedTuple):
    """A function that plans one kind of op, and when to call it."""

    split: Callable[[RuleContext], RuleResult]
    #: Whether to call it even if all operands are replicated, as for a rule that shards them.
    always: bool = False


_RULES: dict[str | torch.Tag, Rule] = {}

Key = OpOverload | OpOverloadPacket | str | torch.Tag


def op_key(op: OpOverload | OpOverloadPacket | str) -> str:
    """Return the name under which an op is registered, such as ``"aten.sort.default"``."""
    return str(op).replace("::", ".")


def rule(*ops: Key, always: bool = False) -> Callable[[F], F]:
    """Register the decorated function as the rule for some ops.

    Each of ``ops`` is an overload, a packet of overloads, a name such as ``"npu::op"``, or a tag.
    With ``always``, the rule is called even if no operand is sharded.
    """

    def register(split: F) -> F:
        for op in ops:
            _RULES[op if isinstance(op, torch.Tag) else op_key(op)] = Rule(split, always)
        return split

    return register


def find_rule(op: object) -> Rule | None:
    """Return the most specific rule for a node's target: by overload, packet, and then tag."""
    if not isinstance(op, OpOverload) or schema_of(op).is_mutable:
        return None
    keys = (str(op), str(op.overloadpacket), *op.tags)
    return next((_RULES[key] for key in keys if key in _RULES), None)


def has_rule(op: OpOverload) -> bool:
    return find_rule(op) is not None
