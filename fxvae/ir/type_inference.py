"""Infers the type of an op's result from the types of its arguments."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.ir.metadata import type_of
from fxvae.ir.types import TensorType
from fxvae.support.trees import leaves, map_leaves

_KNOWN: dict[tuple[Any, str], Any] = {}
_MOST_KNOWN = 2**13


def result_type(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The type of a call's result. The op runs on meta tensors, once for each set of types."""
    args, kwargs = map_leaves(type_of, (args, dict(kwargs)), fx.Node)
    if op is operator.getitem:
        return args[0][args[1]]
    key = op, repr((args, kwargs))
    if key not in _KNOWN:
        if len(_KNOWN) >= _MOST_KNOWN:
            _KNOWN.clear()
        _KNOWN[key] = _infer(op, args, kwargs)
    return _KNOWN[key]


def _infer(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    devices = [type_.device for type_ in leaves((args, kwargs), TensorType)]
    # A scalar tensor on the CPU may be an operand of an op on another device.
    device = kwargs.get("device") or max(devices, key=lambda each: each.type != "cpu")
    out = op(*map_leaves(_on_meta, args), **map_leaves(_on_meta, kwargs))

    def placed(x: Any) -> TensorType | None:
        return replace(TensorType.of(x), device=device) if isinstance(x, Tensor) else None

    return tuple(map(placed, out)) if isinstance(out, tuple | list) else placed(out)


def _on_meta(argument: Any) -> Any:
    if isinstance(argument, TensorType):
        return argument.on("meta").empty()
    return "meta" if isinstance(argument, torch.device) else argument
