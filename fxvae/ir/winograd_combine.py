"""The output transform of a Winograd form along one dim: as ATen ops, and as one op of its own.

The products of a tile lie side by side in the channels. Each output of the tile is a *phase*. As
one op, the transform can be fused with whatever reads those outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxvae.geometry.indices import Shape
from fxvae.geometry.winograd import Matrix, minimal_filter
from fxvae.ir.ops import aten
from fxvae.ir.winograd import LIBRARY

LIBRARY.define("winograd_combine(Tensor products, int dim, int tile, int taps) -> Tensor")
#: Makes the outputs of F(``tile``, ``taps``) along ``dim``, which counts from the end. The result
#: has float32 at least.
COMBINE = torch.ops.fxvae.winograd_combine.default


def combined(products: Any, shape: Shape, dim: int, tile: int, taps: int) -> Any:
    """Do what ``COMBINE`` does, to a tensor or a proxy of ``shape`` that needs no wider dtype."""
    matrix, sizes = minimal_filter(tile, taps).combine, list(shape)
    sizes[1], sizes[dim] = shape[1] // len(matrix[0]), shape[dim] * tile
    each = [
        aten.slice.Tensor(products, 1, at, at + sizes[1]) for at in range(0, shape[1], sizes[1])
    ]
    phases = [aten.unsqueeze.default(y, dim) for y in times(matrix, each)]
    return aten.reshape.default(aten.cat.default(phases, dim), sizes)


def _called(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def times(matrix: Matrix, operands: Sequence[Any], call: Callable[..., Any] = _called) -> list[Any]:
    """Multiply a matrix with a vector of tensors. ``call`` applies each op."""
    sums = []
    for row in matrix:
        terms = [(float(factor), x) for factor, x in zip(row, operands, strict=True) if factor]
        (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else call(aten.mul.Tensor, total, factor)
        for factor, x in rest:
            total = call(aten.add.Tensor, total, x, alpha=1 if factor == 1 else factor)
        sums.append(total)
    return sums


def _combine(products: Tensor, *settings: int) -> Tensor:
    wide = products.to(torch.promote_types(products.dtype, torch.float32))
    result: Tensor = combined(wide, tuple(products.shape), *settings)
    return result


LIBRARY.impl("winograd_combine", _combine, "CompositeExplicitAutograd")
