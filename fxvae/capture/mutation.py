"""Finds or makes the functional form of an op that writes to its arguments."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fxvae.ir.ops import aten
from fxvae.support._torch.dispatch import OpOverload, by_name, schema_of, tree_leaves, tree_map


@cache
def pure_twin(op: OpOverload) -> OpOverload | None:
    """The functional overload of an in-place or ``out=`` op: ``aten.add`` for ``aten.add_``."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not schema_of(op).returns:
        return None
    if name.endswith("_"):
        names = [f"{name}functional", name[:-1]]
    elif len(schema_of(op).returns) == 1 and torch.Tag.nondeterministic_seeded not in op.tags:
        names = [name]
    else:
        return None

    def signature(candidate: OpOverload) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in schema_of(candidate).arguments]

    wanted = [each for each in signature(op) if each[0] != "out"]
    packets = (getattr(aten, twin, None) for twin in names)
    overloads = (getattr(p, overload) for p in packets if p for overload in p.overloads())
    pure = (x for x in overloads if not schema_of(x).is_mutable)
    return next((x for x in pure if signature(x) == wanted), None)


@dataclass(frozen=True)
class OnCopies:
    """A mutating op made pure. It returns the op's new tensors, then the arguments it wrote."""

    op: OpOverload

    @property
    def __name__(self) -> str:
        return str(self.op.overloadpacket)

    def _is_written(self) -> dict[str, bool]:
        return {argument.name: argument.is_write for argument in schema_of(self.op).arguments}

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        is_written = self._is_written()
        named = by_name(self.op, args, kwargs)
        leaves = tree_leaves([value for name, value in named.items() if is_written[name]])
        return [leaf for leaf in leaves if leaf is not None]

    def results(self, out: Any) -> list[Any]:
        returns = schema_of(self.op).returns
        items = [out] if len(returns) == 1 else [out[i] for i in range(len(returns))]
        return [item for item, kind in zip(items, returns, strict=True) if not kind.alias_info]

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        copies = {id(x): aten.clone.default(x) for x in self.written(args, kwargs)}
        args, kwargs = tree_map(lambda x: copies.get(id(x), x), (args, kwargs))
        return *self.results(self.op(*args, **kwargs)), *self.written(args, kwargs)
