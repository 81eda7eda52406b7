"""Runs a function on meta tensors, many times faster than a trace, to see which ops it calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxvae.capture.direct import pretending
from fxvae.capture.strides import Strided
from fxvae.support._torch.dispatch import OpOverload, TorchDispatchMode, schema_of, tree_map
from fxvae.support.trees import map_leaves

_META = torch.device("meta")


class Rehearsal(NamedTuple):
    #: Each op, with its weights and the numbers that it computes with, but without sizes.
    ops: list[Hashable]
    #: What the function returned, in meta tensors.
    result: Any

    def repeats(self, other: Rehearsal, times: int) -> bool:
        """Whether the longer of the two differs only by so many more passes through one loop."""
        short, long = sorted((self.ops, other.ops), key=len)
        period, rest = divmod(len(long) - len(short), times)
        same = sum(
            1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(short, long, strict=False))
        )
        last_pass = short[max(same - period, 0) : same]
        return bool(period) and not rest and long == short[:same] + last_pass * times + short[same:]


def rehearse(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Rehearsal:
    """The function may store meta tensors. It is for the caller to undo that."""
    mode = _MetaMode()
    args, kwargs = tree_map(_on_meta, (args, kwargs))
    with pretending(), mode:
        return Rehearsal(mode.ops, fn(*args, **kwargs))


class _MetaMode(TorchDispatchMode):
    """Torch infers most shapes in Python, and slowly. This asks it once for each kind of call."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[Hashable] = []
        self._known: dict[Hashable, Strided] = {}

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, marks = kwargs or {}, list[object]()
        for value, is_size in zip(args, _sizes(op), strict=False):
            if isinstance(value, torch.nn.Parameter):
                marks.append(id(value))
            elif not is_size and isinstance(value, int | float | str):
                marks.append(value)
        self.ops.append((op, *marks))
        key = op, *map(_kind, args), *map(_kind, kwargs.items())
        if known := self._known.get(key):
            return known.empty(_META)
        args, kwargs = map_leaves(_on_meta, (args, kwargs))
        out = op(*args, **kwargs)
        if (
            isinstance(out, Tensor)
            and not _shares_memory(out, args)
            and not schema_of(op).is_mutable
        ):
            self._known[key] = Strided.of(out)
        return out


@cache
def _sizes(op: OpOverload) -> list[bool]:
    """Return whether each argument is a size or an index."""
    return ["int" in str(each.type).lower() for each in schema_of(op).arguments]


def _kind(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_kind, value)) if isinstance(value, list | tuple) else (type(value), value)


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_meta:
        return Strided.of(value).empty(_META)
    return _META if isinstance(value, torch.device) else value


def _shares_memory(out: Tensor, args: Sequence[Any]) -> bool:
    return (
        bool(args)
        and isinstance(args[0], Tensor)
        and out.untyped_storage() is args[0].untyped_storage()
    )
