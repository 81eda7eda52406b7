"""Ops that are recorded as the simpler ops that they consist of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxvae.capture.comfy_kitchen import reference_of
from fxvae.geometry.window import Window, per_dim
from fxvae.ir.ops import aten
from fxvae.support._torch.dispatch import OpOverload, decompositions, eager_definition

Ints = Sequence[int]


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts = accumulate(sizes, initial=0)
    return [aten.slice.Tensor(x, dim, a, a + n) for a, n in zip(starts, sizes, strict=False)]


def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    starts = range(0, max(x.shape[dim], 1), max(size, 1))
    return [aten.slice.Tensor(x, dim, start, start + size) for start in starts]


def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


def _batch_norm(*args: Any) -> Tensor:
    # The composite picks a vendor's kernel, which would make the graph depend on the device.
    result: Tensor = aten.native_batch_norm.default(*args[:8])[0]
    return result


def _masked_assignment(
    x: Tensor, indices: Sequence[Tensor | None], value: Tensor, adds: bool = False
) -> Any:
    """Express ``x[mask] = number`` as a pointwise op."""
    mask = indices[0]
    if adds or len(indices) > 1 or value.ndim or mask is None or mask.dtype != torch.bool:
        return NotImplemented
    mask = mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
    return x.copy_(torch.where(mask, value.to(x.device, x.dtype), x))


def _multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *parameters: Any
) -> Any:
    """The fused kernel of ``nn.MultiheadAttention``, when it has no mask."""
    in_weight, in_bias, out_weight, out_bias, *options = parameters
    mask, need_weights, average, _ = options + [None, True, True, None][len(options) :]
    if mask is not None:
        return NotImplemented
    projected = map(F.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    weights = (q @ k.mT * (width // heads) ** -0.5).softmax(-1) if need_weights else None
    if weights is not None and average:
        weights = weights.mean(1)
    return F.linear(mixed, out_weight, out_bias), weights


def _resize(op: Any, x: Tensor, size: Sequence[int], *rest: Any) -> Any:
    """An eager ``interpolate`` reaches a sharded tensor in this form, and not as ``op.vec``."""
    corners = [each for each in rest if isinstance(each, bool)]
    scales = [each for each in rest[len(corners) :] if each is not None]
    if not scales:
        return op.vec(x, size, *corners, None)
    scaled = [int(length * scale) for length, scale in zip(x.shape[2:], scales, strict=False)]
    return op.vec(x, None, *corners, scales) if scaled == list(size) else NotImplemented


def _windows(kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> list[Window]:
    lists = (per_dim(each, 2) for each in (kernel, stride, padding, dilation))
    return [Window(*row) for row in zip(*lists, strict=True)]


def _unfold(x: Tensor, *parameters: Ints) -> Tensor:
    """``F.unfold`` cuts the rows into frames, and then the columns."""
    rows, columns = windows = _windows(*parameters)
    if rows.padding or columns.padding:
        x = F.pad(x, [columns.padding, columns.padding, rows.padding, rows.padding])
    for window in windows:  # The first appends a dim, so that the columns are then second last.
        x = x.unfold(-2, window.reach + 1, window.stride)[..., :: window.dilation]
    return x.movedim((-4, -3), (-2, -1)).flatten(-2).flatten(-4, -2).contiguous()


def _fold(x: Tensor, size: Ints, *parameters: Ints) -> Tensor:
    """``F.fold`` takes the steps of ``F.unfold`` backwards, and adds where frames overlap."""
    rows, columns = windows = _windows(*parameters)
    lengths = [n + 2 * w.padding for n, w in zip(per_dim(size, 2), windows, strict=True)]
    counts = [(n - w.reach - 1) // w.stride + 1 for n, w in zip(lengths, windows, strict=True)]
    x = x.unflatten(-2, (-1, rows.kernel, columns.kernel)).unflatten(-1, counts)
    x = x.movedim((-2, -1), (-4, -3))
    for window, length in zip(windows[::-1], lengths[::-1], strict=True):
        if window.dilation > 1:
            x = F.pad(x[..., None], [0, window.dilation - 1]).flatten(-2)[..., : window.reach + 1]
        shape = [*x.shape[:-3], length, x.shape[-2]]
        x = aten.unfold_backward.default(x, shape, x.ndim - 3, window.reach + 1, window.stride)
        x = x.narrow(-2, window.padding, length - 2 * window.padding)
    return x.contiguous()


_RESIZES = (
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
)

_DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    **{op.default: partial(_resize, op) for op in (getattr(aten, name) for name in _RESIZES)},
    aten.split.Tensor: _split,
    aten.unsafe_split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: _unbind,
    aten.stack.default: _stack,
    aten.batch_norm.default: _batch_norm,
    aten.im2col.default: _unfold,
    aten.col2im.default: _fold,
    # Torch's definition in Python draws other noise than eager, and copies an idle dropout.
    aten.dropout.default: eager_definition(aten.dropout.default),
    aten.index_put_.default: _masked_assignment,
    aten._native_multi_head_attention.default: _multi_head_attention,
    **decompositions(
        aten.native_batch_norm,
        aten._native_batch_norm_legit,
        aten._native_batch_norm_legit_no_training,
        aten.cudnn_batch_norm,
        aten.native_group_norm,
        aten.native_group_norm_backward,
        aten.native_layer_norm,
        aten._euclidean_dist,
        aten.channel_shuffle,
        aten.glu,
        aten.rot90,
        aten.mse_loss,
        aten.smooth_l1_loss,
        aten.huber_loss,
        aten.binary_cross_entropy_with_logits,
    ),
}


#: Users' definitions of ops, by the name of an overload or of a packet.
OVERRIDES: dict[str, Callable[..., Any]] = {}


def decomposition(op: OpOverload, has_rule: bool) -> Callable[..., Any] | None:
    """Return the function that runs ``op`` as simpler ops.

    For a primitive that function gives ``NotImplemented``, or ``Local`` if it is a user's rule.
    """
    override = OVERRIDES and (OVERRIDES.get(str(op)) or OVERRIDES.get(str(op.overloadpacket)))
    if override or has_rule:
        return override or None
    return _DECOMPOSITIONS.get(op) or reference_of(op) or op.decompose
