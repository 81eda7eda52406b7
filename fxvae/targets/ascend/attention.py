"""Rewrites attention so that it never builds the full matrix of scores.

At video sizes that matrix is larger than the device's memory. Left alone, torch_npu picks an op
that GE cannot convert, or plain matmuls for a wide head.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

#: Queries per chunk. Memory then grows with the keys alone, and the matmuls still fill a device.
CHUNK = 512

# The documented limits of npu_fused_infer_attention_score.
_MAX_HEAD_SIZE, _HEAD_ALIGNMENT, _MAX_HEADS, _MAX_BATCH = 512, 16, 256, 65535
_HIGH_PRECISION, _HIGH_PRECISION_WITH_EMPTY_ROWS = 0, 2


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute ``scaled_dot_product_attention`` by the fused NPU op if it fits, else by matmuls."""
    if dropout_p:
        raise NotImplementedError("it applies dropout. Call eval() on the model")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    shape = (*batch, query.size(-2), value.size(-1))
    if 0 in (*shape, key.size(-2)):
        return query.new_zeros(shape)
    scale = query.size(-1) ** -0.5 if scale is None else scale
    q, k, v = (_four_dims(x.expand(*batch, -1, -1), batch) for x in (query, key, value))
    mask = None if attn_mask is None else _four_dims(attn_mask, batch)

    kernel = fused
    if not (q.device.type == "npu" and fits_fused(q, v, mask)):
        kernel = matmuls
        q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v))
    elif mask is None and not is_causal:
        return fused(q, k, v, None, scale).reshape(shape)

    # A mask is as large as the scores, so the fused op too is then given a chunk at a time.
    chunks = []
    for start in range(0, q.size(2), CHUNK):
        rows = slice(start, min(start + CHUNK, q.size(2)))
        part = mask if mask is None or mask.size(2) == 1 else mask[:, :, rows]
        if is_causal:
            positions = torch.arange(rows.start, rows.stop, device=q.device).view(1, 1, -1, 1)
            part = torch.arange(k.size(2), device=q.device) <= positions
        chunks.append(kernel(q[:, :, rows], k, v, part, scale).to(query.dtype))
    return torch.cat(chunks, dim=2).reshape(shape)


def attention_op_by_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Leave the choice of a kernel to torch_npu, unless it would build the matrix of scores."""
    has_kernel = (
        query.dim() == value.dim() == 4
        and query.size(3) % _HEAD_ALIGNMENT == 0
        and fits_fused(query, value, None)
        and (attn_mask is None or attn_mask.dtype == torch.bool)
    )
    run = F.scaled_dot_product_attention if has_kernel or dropout_p else attention
    return run(query, key, value, attn_mask, dropout_p, *args, **kwargs)


def fits_fused(q: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether these are within the fused op's documented limits, such as one mask for all heads."""
    return (
        q.dtype in (torch.float16, torch.bfloat16)
        and max(q.size(3), v.size(3)) <= _MAX_HEAD_SIZE
        and q.size(0) <= _MAX_BATCH
        and q.size(1) <= _MAX_HEADS
        and (mask is None or (mask.dtype == torch.bool and mask.size(1) == 1))
    )


def fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Call the only fused op that is documented for both graph modes and for every current chip.

    Queries, keys and values are [batch, heads, tokens, size], and the mask has four dims too.
    """
    if q.size(2) == 1:  # One query selects a kernel for decoding, which has other limits.
        return matmuls(q.float(), k.float(), v.float(), mask, scale).to(q.dtype)
    # It needs one aligned head size. Zero channels add nothing to a score or to a value.
    size = _HEAD_ALIGNMENT * math.ceil(max(q.size(3), v.size(3)) / _HEAD_ALIGNMENT)
    padded = (x if x.size(3) == size else F.pad(x, (0, size - x.size(3))) for x in (q, k, v))
    out: Tensor = torch.ops.npu.npu_fused_infer_attention_score(
        *(x.contiguous() for x in padded),
        # True means "hide" here, and "attend" in torch.
        atten_mask=None if mask is None else ~mask.expand(-1, 1, q.size(2), k.size(2)),
        num_heads=q.size(1),
        scale=scale,
        input_layout="BNSD",
        inner_precise=_HIGH_PRECISION if mask is None else _HIGH_PRECISION_WITH_EMPTY_ROWS,
    )[0]
    return out[..., : v.size(3)]


def matmuls(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Compute the same as :func:`fused` with matmuls and a softmax."""
    scores = (q * scale) @ k.mT
    return scores.softmax(-1) @ v if mask is None else _masked_mean(scores, mask, v)


def _masked_mean(scores: Tensor, mask: Tensor, v: Tensor) -> Tensor:
    """Average the values by the masked scores. As in torch, a fully masked query yields zeros."""
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(-1) @ v).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: Sequence[Tensor] = (),
    mask_buffers: Sequence[Tensor] = (),
) -> tuple[Tensor, None, None]:
    """Compute ``flex_attention`` with matmuls, one chunk of queries at a time.

    Its score and mask functions are written for single positions, and run on broadcast indices.
    """
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (query, key, value))
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    batch, head, row, column = (
        torch.arange(size, device=q.device).view(-1, *[1] * (3 - dim))
        for dim, size in enumerate((*q.shape[:3], k.size(2)))
    )
    chunks = []
    for rows, positions in zip(q.split(CHUNK, dim=2), row.split(CHUNK), strict=True):
        where = batch, head, positions, column
        scores = fx.Interpreter(score_mod).run((rows * scale) @ k.mT, *where, *score_buffers)
        mask = fx.Interpreter(block_mask[-1]).run(*where, *mask_buffers)
        chunks.append(_masked_mean(scores, mask, v).to(query.dtype))
    return torch.cat(chunks, dim=2), None, None


def fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, layout: str, *args: Any, **kwargs: Any
) -> Any:
    """Transpose ``npu_fusion_attention`` from BSND to BNSD, the layout that GE converts."""
    op = torch.ops.npu.npu_fusion_attention.default
    if layout != "BSND":
        return op(query, key, value, head_num, layout, *args, **kwargs)
    tensors = (x.transpose(1, 2) for x in (query, key, value))
    out, *statistics = op(*tensors, head_num, "BNSD", *args, **kwargs)
    return out.transpose(1, 2), *statistics


def _four_dims(x: Tensor, batch: torch.Size) -> Tensor:
    """Fold all but the last of the ``batch`` dims into one, and keep broadcast dims at 1."""
    x = x.reshape((1,) * (max(len(batch) + 2, 4) - x.dim()) + x.shape)
    if x.dim() > 4 and math.prod(x.shape[:-3]) > 1:
        x = x.expand(*batch[:-1], -1, -1, -1)
    return x.flatten(0, -4)
