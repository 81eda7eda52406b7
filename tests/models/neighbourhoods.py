"""Stand-ins for the ops of NATTEN and comfy-kitchen, defined from their documentation.

They have the real names and arguments, and run on a CPU under a dense mask.
"""

import math
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor


def window(size, kernel, stride=1, dilation=1, is_causal=False):
    """Whether each token sees each other one, along one dim."""
    mask = torch.zeros(size, size, dtype=torch.bool)
    for offset in range(dilation):
        peers = mask[offset::dilation, offset::dilation]
        for i, row in enumerate(peers):
            group = range(len(peers))[i // stride * stride :][:stride]
            if is_causal:
                row[max(group[-1] - kernel + 1, 0) : i + 1] = True
                continue
            first = group[min(stride // 2, len(group) - 1)] - kernel // 2
            while first + kernel > len(peers):
                first -= 1
            row[max(first, 0) :][:kernel] = True
    return mask


def neighbourhood_attention(q, k, v, scale, *settings):
    """On ``[batch, *grid, heads, channels]``, with a list for each argument of :func:`window`."""
    mask = reduce(torch.kron, map(window, q.shape[1:-2], *settings))
    flat = (x.flatten(1, -3).transpose(1, 2) for x in (q, k, v))
    result = F.scaled_dot_product_attention(*flat, mask, scale=scale, enable_gqa=True)
    return result.transpose(1, 2).reshape(*q.shape[:-1], -1).contiguous()


def _result_like(q, v):
    return q.new_empty(*q.shape[:-1], v.shape[-1])


@torch.library.custom_op("comfy_kitchen::na3d", mutates_args=())
def comfy_na3d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: list[int],
    is_causal: list[bool],
    scale: float | None,
) -> Tensor:
    return neighbourhood_attention(q, k, v, scale, kernel_size, [1] * 3, [1] * 3, is_causal)


comfy_na3d.register_fake(lambda q, k, v, *_: _result_like(q, v))


def _order(grid, tile_shape):
    """Any order of the tokens will do for the tiles' own, as only these ops know it."""
    return torch.arange(math.prod(grid)).roll(math.prod(tile_shape))


def _define_natten(n):
    def forward(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: list[int],
        stride: list[int],
        dilation: list[int],
        is_causal: list[bool],
        scale: float,
        q_tile_shape: list[int],
        kv_tile_shape: list[int],
    ) -> tuple[Tensor, Tensor]:
        settings = kernel_size, stride, dilation, is_causal
        return neighbourhood_attention(query, key, value, scale, *settings), query.sum(-1)

    def permute(
        input_tensor: Tensor, tile_shape: list[int], dilation: list[int], flip_tiled_dims: bool
    ) -> Tensor:
        return input_tensor.flatten(1, n)[:, _order(input_tensor.shape[1:-2], tile_shape)]

    def unpermute(
        input_tensor: Tensor,
        token_layout_shape: list[int],
        tile_shape: list[int],
        dilation: list[int],
        flip_tiled_dims: bool,
    ) -> Tensor:
        back = _order(token_layout_shape, tile_shape).argsort()
        return input_tensor[:, back].unflatten(1, token_layout_shape)

    def hopper(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: list[int],
        stride: list[int],
        dilation: list[int],
        is_causal: list[bool],
        scale: float,
        q_shape: list[int],
        kv_shape: list[int],
        qkv_shape: list[int],
        q_tile_shape: list[int],
        kv_tile_shape: list[int],
        kernel_schedule_int: int,
    ) -> tuple[Tensor, Tensor]:
        tiles = zip((query, key, value), (q_tile_shape, kv_tile_shape, kv_tile_shape), strict=True)
        operands = (unpermute(x, qkv_shape, tile, dilation, True) for x, tile in tiles)
        result = neighbourhood_attention(*operands, scale, kernel_size, stride, dilation, is_causal)
        return permute(result, q_tile_shape, dilation, True), query.sum(-1)

    def attended(query, key, value, *_):
        return _result_like(query, value), query.sum(-1)

    for name, kernel, fake in (
        (f"na{n}d_forward", forward, attended),
        (f"hopper_na{n}d_forward", hopper, attended),
        (f"token_permute_{n}d", permute, permute),
        (f"token_unpermute_{n}d", unpermute, unpermute),
    ):
        torch.library.custom_op(f"natten::{name}", kernel, mutates_args=()).register_fake(fake)


for _n in (1, 2, 3):
    _define_natten(_n)


def natten(q, k, v, kernel, stride, dilation, is_causal, on_hopper=False):
    """Call the ops that NATTEN's ``na1d``, ``na2d`` or ``na3d`` calls."""
    ops, n, grid = torch.ops.natten, len(kernel), list(q.shape[1:-2])
    settings, tiles = (kernel, stride, dilation, is_causal, 0.4), ([2] * n, [3] * n)
    if not on_hopper:
        return getattr(ops, f"na{n}d_forward")(q, k, v, *settings, *tiles)[0]
    permute = getattr(ops, f"token_permute_{n}d")
    q = permute(q, tiles[0], dilation, True)
    k, v = permute(k, tiles[1], dilation, True), permute(v, tiles[1], dilation, True)
    result, _ = getattr(ops, f"hopper_na{n}d_forward")(
        q, k, v, *settings, grid, grid, grid, *tiles, 0
    )
    return getattr(ops, f"token_unpermute_{n}d")(result, grid, tiles[0], dilation, True)
