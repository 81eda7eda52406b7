"""Defines the dialect of each Ascend compiler: the ops that it accepts, and their rewrites."""

from collections.abc import Callable
from typing import Any

import torch

from fxvae.ir.ops import aten
from fxvae.support._torch.dispatch import OpOverload, is_composite
from fxvae.targets.ascend import arithmetic, attention, check, movement, spatial
from fxvae.targets.ascend.lean import make_lean
from fxvae.targets.ascend.legalize import Dialect

#: The ATen ops whose GE converter is implemented. Many others have one that only raises.
CONVERTED = frozenset(
    getattr(getattr(aten, name), overload or "default")
    for name, _, overload in (
        word.partition(".")
        for word in """
        abs acos acosh add.Scalar add.Tensor addcdiv addcmul asin asinh atan atanh
        bitwise_and.Tensor bitwise_not bitwise_or.Tensor ceil clamp clamp.Tensor clamp_min cos cosh
        div.Scalar div.Tensor div.Tensor_mode elu erf erfinv exp expm1 floor floor_divide
        hardsigmoid hardswish hardtanh isinf leaky_relu lerp.Scalar log log10 log1p log2
        logical_and logical_not logical_or masked_fill.Scalar masked_fill.Tensor maximum minimum
        mish mul.Scalar mul.Tensor nan_to_num neg pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
        _prelu_kernel reciprocal relu remainder.Scalar remainder.Tensor round rsqrt rsub.Scalar
        rsub.Tensor sigmoid sign silu sin sinh sqrt sub.Tensor tan tanh threshold where.self
        eq.Scalar eq.Tensor ge.Scalar ge.Tensor gt.Scalar gt.Tensor le.Scalar le.Tensor lt.Scalar
        lt.Tensor ne.Scalar ne.Tensor

        all any any.dim argmax argmin cumsum linalg_vector_norm _log_softmax logsumexp max max.dim
        mean mean.dim _softmax sort sum sum.dim_IntList topk

        addmm baddbmm bmm mm convolution _adaptive_avg_pool2d avg_pool2d max_pool2d_with_indices
        max_pool3d_with_indices grid_sampler_2d grid_sampler_3d upsample_nearest2d
        _native_batch_norm_legit_no_training native_group_norm native_layer_norm _fft_c2c

        as_strided cat constant_pad_nd copy embedding expand flip gather index.Tensor index_add
        index_select permute repeat reshape scatter.src scatter.value scatter_add
        searchsorted.Tensor select.int select_scatter slice.Tensor slice_scatter split.Tensor
        split_with_sizes squeeze squeeze.dim stack t _to_copy transpose.int tril triu unbind.int
        unsqueeze _unsafe_index.Tensor view.dtype view_as_complex view_as_real

        arange.start_step empty.memory_format fill.Scalar fill.Tensor full linspace ones rand
        randint randn randn.generator scalar_tensor zeros
        """.split()  # noqa: SIM905
    )
)

#: Both compilers need these rewrites.
_ATTENTION: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: attention.attention,
    torch.ops.higher_order.flex_attention: attention.flex_attention,
}


def ge() -> Dialect:
    """GE accepts an ATen op only if it has a converter. Ops of other libraries are passed on."""
    rewrites = {**_ATTENTION, **arithmetic.REWRITES, **movement.REWRITES, **spatial.REWRITES}
    if hasattr(torch.ops.npu, "npu_fusion_attention"):
        rewrites[torch.ops.npu.npu_fusion_attention.default] = attention.fusion_attention
    return Dialect("ascend_ge", rewrites, _converts, check.ge_fault, make_lean)


def aclgraph() -> Dialect:
    """An ACL graph replays eager kernels, so it accepts nearly every op."""
    return Dialect("ascend_aclgraph", _ATTENTION, _aliases_predictably, check.fault)


def _converts(op: OpOverload) -> bool:
    return op in CONVERTED or op.namespace not in ("aten", "prims")


def _aliases_predictably(op: OpOverload) -> bool:
    """Whether the op's schema tells for sure if its result is a view.

    npugraph_ex makes ops work in place, so it cannot take a ``reshape``, which may or may not copy.
    """
    return not (op.is_view and is_composite(op))
