"""Attention becomes the fused op or chunks of matmuls, and never a full matrix of scores."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxvae
from fxvae.targets.ascend import attention, dialects
from fxvae.targets.ascend.legalize import legalize
from tests.targets.ascend import reference  # noqa: F401
from tests.targets.ascend.lowering import lower, on_npu, trace


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def mask_with_an_empty_row(*shape):
    mask = randn(*shape) > -0.5
    mask[..., -1, :] = shape[-2] == 1
    return mask


def additive(mask):
    return randn(*mask.shape).masked_fill(~mask, -math.inf)


@pytest.mark.parametrize(
    ("batch", "kv_batch", "mask", "flags"),
    [
        ((2, 3), (2, 3), None, {"scale": 0.3}),
        ((), (), None, {}),
        ((2,), (2,), mask_with_an_empty_row(2, 11, 7), {}),
        ((2, 3), (2, 3), mask_with_an_empty_row(2, 1, 1, 7), {}),
        ((2, 3), (1, 3), additive(mask_with_an_empty_row(11, 7)), {}),
        ((2, 2, 3), (2, 2, 3), mask_with_an_empty_row(2, 1, 11, 7), {}),
        ((2, 4), (2, 2), None, {"enable_gqa": True, "is_causal": True}),
    ],
)
def test_chunks_are_exact(monkeypatch, batch, kv_batch, mask, flags):
    monkeypatch.setattr(attention, "CHUNK", 4)
    inputs = [randn(*batch, 11, 6), randn(*kv_batch, 7, 6) + 1, randn(*kv_batch, 7, 5)]
    inputs += [] if mask is None else [mask]
    gm = trace(lambda *args: F.scaled_dot_product_attention(*args, **flags), *inputs)
    legal = legalize(gm, inputs, dialects.ge())
    torch.testing.assert_close(legal.bind(legal.gm)(*inputs), gm(*inputs), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "mask", [None, mask_with_an_empty_row(2, 1, 11, 7), mask_with_an_empty_row(1, 1, 1, 7)]
)
def test_fused_op_is_called_as_documented(mask):
    q, k, v = randn(2, 3, 11, 20), randn(2, 3, 7, 20) + 1, randn(2, 3, 7, 5)
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)
    torch.testing.assert_close(attention.fused(q, k, v, mask, 0.3), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("head", "dtype", "causal", "fused_calls"),
    [
        (512, torch.float16, False, 1),
        (384, torch.bfloat16, False, 1),
        (40, torch.float16, False, 1),
        (64, torch.float16, True, 4),
        (1024, torch.float16, False, 0),
        (512, torch.float32, False, 0),
    ],
)
def test_no_full_score_matrix(head, dtype, causal, fused_calls):
    queries, keys = 2000, 8000
    inputs = on_npu(
        [torch.empty(1, 1, n, head, device="meta") for n in (queries, keys, keys)], dtype
    )
    with inputs[0].fake_mode:
        gm = trace(lambda *args: F.scaled_dot_product_attention(*args, is_causal=causal), *inputs)
    graph = lower(gm, inputs)
    assert graph.types["FusedInferAttentionScore"] == fused_calls
    assert graph.types["SoftmaxV2"] == (0 if fused_calls else 4)
    assert max(value.numel() for value in graph.values) < queries * keys


@pytest.mark.parametrize("layout", ["BNSD", "BSND"])
def test_fusion_attention_lowers_in_both_layouts(layout):
    def fn(q, k, v):
        return torch.ops.npu.npu_fusion_attention(q, k, v, 4, layout, scale=0.25)[0]

    inputs = [randn(1, 4, 4, 16) * n for n in (1, 2, 3)]
    gm = trace(fn, *inputs)
    legal = legalize(gm, inputs, dialects.ge())
    torch.testing.assert_close(legal.bind(legal.gm)(*inputs), gm(*inputs))
    assert lower(gm, on_npu(inputs)).types["FlashAttentionScore"] == 1


def test_flex_attention_is_exact_in_chunks(monkeypatch):
    monkeypatch.setattr(attention, "CHUNK", 4)
    q, k, v, slopes = randn(2, 4, 11, 6), randn(2, 2, 7, 6) + 1, randn(2, 2, 7, 5), randn(4)

    def fn(q, k, v, slopes):
        mask = create_block_mask(lambda b, h, i, j: (i - j).abs() < 3, None, None, 11, 7, "cpu")
        return flex_attention(
            q, k, v, lambda s, b, h, i, j: s + slopes[h] * (i - j), mask, enable_gqa=True
        )

    def compiler(gm, inputs):
        legal = legalize(gm, inputs, dialects.ge())
        return legal.bind(legal.gm)

    result = fxvae.simulate(fn, q, k, v, slopes, world_size=1, compiler=compiler)
    torch.testing.assert_close(result, fn(q, k, v, slopes), rtol=0, atol=1e-12)
