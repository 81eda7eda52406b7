"""The dims along which an op treats each index by itself, or slides a window."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from torch import fx

from fxvae.geometry.window import per_dim
from fxvae.ir.metadata import info_of, type_of
from fxvae.ir.ops import arguments, op_name
from fxvae.ir.types import TensorType
from fxvae.partition.registry import find_rule
from fxvae.partition.rules.pointwise import pointwise
from fxvae.support.trees import leaves

#: For each dim of an operand, the dim of the result that it follows. None if the op mixes it.
Dims = Sequence[int | None]

_LIKE_POINTWISE = {"expand", "repeat", "clone"}
_REDUCTIONS = {
    "all", "amax", "amin", "any", "argmax", "argmin", "linalg_vector_norm", "logsumexp", "max",
    "mean", "min", "prod", "std", "std_mean", "sum", "var", "var_mean",
}  # fmt: skip
#: These mix the dims that their argument ``dim`` or ``dims`` names.
_ALONG = {
    "_log_softmax", "_safe_softmax", "_softmax", "cat", "cumprod", "cumsum", "flip", "gather",
    "index_select", "roll", "slice", "slice_scatter", "sort", "topk", "_fft_c2c", "_fft_c2r",
    "_fft_r2c",
}  # fmt: skip
#: These mix so many of the last dims of their first operand, and all dims of the others.
_TRAILING = {
    "embedding": 0, "view_as_real": 0, "linear": 1, "view_as_complex": 1, "tril": 2, "triu": 2,
    "pixel_shuffle": 3, "pixel_unshuffle": 3,
    **{f"{kind}_pool{n}d": n for kind in ("avg", "max", "_adaptive_avg") for n in (1, 2, 3)},
}  # fmt: skip
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm"}


def is_pointwise(node: fx.Node) -> bool:
    """Whether each element of the result follows the same one of each operand, once broadcast."""
    rule = find_rule(node.target)
    is_like = op_name(node).removeprefix("aten.") in _LIKE_POINTWISE
    return is_like or bool(rule and rule.split is pointwise)


def followed_dims(node: fx.Node, name: str, x: fx.Node) -> Dims:
    """Return the dims of the result that operand ``x`` follows, which the op calls ``name``.

    A dim whose size changes is mixed, whatever this says.
    """
    op, named = op_name(node).removeprefix("aten."), arguments(node)
    own = range(type_of(x).ndim)
    ndim = leaves(info_of(node).type, TensorType)[0].ndim
    aligned = [dim + ndim - len(own) for dim in own]
    is_first = name == ("indices" if op == "embedding" else next(iter(named)))

    def keeping(kept: Sequence[int]) -> Dims:
        return [dim if dim in kept else None for dim in own]

    def listed(dims: object) -> list[int]:
        return [dim % max(len(own), 1) for dim in leaves(dims, int)] or list(own)

    if is_pointwise(node):
        return aligned
    if op == "pad":
        padded = [ndim - 1 - place // 2 for place, amount in enumerate(named["pad"]) if amount]
        return keeping([dim for dim in own if dim not in padded])
    if op == "permute":
        return [named["dims"].index(dim) for dim in own]
    if op == "select":
        return [None if dim == named["dim"] else dim - (dim > named["dim"]) for dim in own]
    if op == "select_scatter":
        rest = [dim for dim in range(ndim) if dim != named["dim"] % ndim]
        return keeping(rest) if is_first else rest
    if op in _REDUCTIONS:
        kept = [dim for dim in own if dim not in listed(named.get("dim"))]
        if named.get("keepdim"):
            return keeping(kept)
        return [kept.index(dim) if dim in kept else None for dim in own]
    if op in _ALONG and len(own) == ndim:
        mixed = listed(named.get("dims", named.get("dim")))
        return keeping([dim for dim in own if dim not in mixed])
    if op in _PRODUCTS and len(own) > 1:
        is_added = name == "self" and op in ("addmm", "baddbmm")
        summed = -2 if name in ("other", "mat2", "batch2") else -1
        if all(type_of(each).ndim > 1 for each in node.all_input_nodes[-2:]):
            return [None if dim == ndim + summed and not is_added else dim for dim in aligned]
    if op == "scaled_dot_product_attention":
        sees_queries = name in ("query", "attn_mask") and not named["is_causal"]
        return [dim if dim < ndim - 2 + sees_queries else None for dim in aligned]
    if op == "fxvae.local_attention":
        return keeping([0])
    if op.startswith("grid_sampler"):
        return keeping([0, 1]) if is_first else [0, *range(2, ndim), None]
    if op == "unfold" and own:
        return keeping([dim for dim in own if dim not in listed(named["dimension"])])
    if op == "unfold_backward" and ndim:
        return keeping([dim for dim in range(ndim) if dim != named["dim"] % ndim])
    if not is_first:
        return keeping(())
    if op in _TRAILING:
        return keeping(own[: len(own) - _TRAILING[op]])
    if op in ("layer_norm", "rms_norm"):
        return keeping(own[: len(own) - len(named["normalized_shape"])])
    if "upsample_" in op:
        scales = [1, 1, *(named.get("scale_factors") or [1] * (ndim - 2))]
        return keeping([dim for dim in own if scales[dim] == 1])
    return keeping([0] if op in ("convolution", "group_norm") else ())


def rate_along(node: fx.Node, dim: int) -> Fraction | None:
    """Return how far an op's result moves along ``dim`` when its first operand moves by one index.

    None unless it slides a window there that never meets padding.
    """
    op, named = op_name(node).removeprefix("aten."), arguments(node)
    if op == "convolution" and dim >= 2 and not named["transposed"]:
        count = type_of(node).ndim - 2
        stride, padding = (per_dim(named[name], count)[dim - 2] for name in ("stride", "padding"))
        return None if padding else Fraction(1, stride)
    if op in ("avg_pool3d", "max_pool3d") and (axis := dim - type_of(node).ndim) >= -3:
        stride = per_dim(named["stride"] or named["kernel_size"], 3)[axis]
        is_padded = per_dim(named["padding"], 3)[axis] or named["ceil_mode"]
        return None if is_padded else Fraction(1, stride)
    if "upsample_nearest" in op and dim >= 2:
        rate = Fraction(type_of(node).shape[dim], type_of(node.all_input_nodes[0]).shape[dim])
        scales = named.get("scale_factors")
        return rate if rate.denominator == 1 and (not scales or scales[dim - 2] == rate) else None
    return None
