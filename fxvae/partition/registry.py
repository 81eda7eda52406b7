"""The table from ops to rules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fxvae.partition.context import RuleContext
from fxvae.support._torch.dispatch import OpOverload, OpOverloadPacket, schema_of

F = TypeVar("F", bound=Callable[[RuleContext], Any])


@dataclass(frozen=True)
class Rule:
    #: Returns a value, or a tuple with a value for each result.
    split: Callable[[RuleContext], Any]
    #: Whether the rule is asked even if no operand is cut, as one that makes cuts must be.
    always: bool = False


_RULES: dict[str | torch.Tag, Rule] = {}

Key = OpOverload | OpOverloadPacket | str | torch.Tag


def op_key(op: OpOverload | OpOverloadPacket | str) -> str:
    return str(op).replace("::", ".")


def rule(*ops: Key, always: bool = False) -> Callable[[F], F]:
    """Register a rule for overloads, whole packets, names such as ``"npu::op"``, or a tag."""

    def register(split: F) -> F:
        for op in ops:
            _RULES[op if isinstance(op, torch.Tag) else op_key(op)] = Rule(split, always)
        return split

    return register


def find_rule(op: Any) -> Rule | None:
    """The most specific rule for the target of a node."""
    if not isinstance(op, OpOverload) or schema_of(op).is_mutable:
        return None
    keys = (str(op), str(op.overloadpacket), *op.tags)
    return next((_RULES[key] for key in keys if key in _RULES), None)


def has_rule(op: OpOverload) -> bool:
    return find_rule(op) is not None
