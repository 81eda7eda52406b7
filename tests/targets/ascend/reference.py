"""CPU kernels for the NPU's own ops, written from the formulas in the vendor's documentation.

They check how fxvae calls and splits these ops. They say nothing about the NPU's kernels.
"""

import math

import torch
import torch.nn.functional as F


def _attend(q, k, v, layout, scale, hidden, bias=None):
    if layout == "BSND":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return _attend(q, k, v, "BNSD", scale, hidden, bias).transpose(1, 2).contiguous()
    assert layout == "BNSD"
    scores = q @ k.mT * scale
    if bias is not None:
        scores = scores + bias
    if hidden is not None:
        assert hidden.shape[-2:] == scores.shape[-2:]
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    return scores.softmax(-1).nan_to_num() @ v


def fused_infer_attention_score(
    q, k, v, *, input_layout, scale=1.0, atten_mask=None, pse_shift=None, **_
):
    assert q.size(-1) == v.size(-1)
    return _attend(q, k, v, input_layout, scale, atten_mask, pse_shift), torch.zeros(1)


def prompt_flash_attention(q, k, v, *, input_layout, scale_value=1.0, atten_mask=None, **_):
    return _attend(q, k, v, input_layout, scale_value, atten_mask)


def fusion_attention(q, k, v, heads, layout, pse=None, padding=None, mask=None, scale=1.0, *_):
    statistics = torch.zeros(q.size(0), heads, q.size(layout.index("S")), 8)
    out = _attend(q, k, v, layout, scale, mask)
    return out, statistics, statistics.clone(), q.new_empty(0), 0, 0, 0


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd.float()


def group_norm_silu(x, weight, bias, groups, eps=1e-5):
    var, mean = torch.var_mean(x.reshape(x.size(0), groups, -1), -1, correction=0)
    return F.silu(F.group_norm(x, groups, weight, bias, eps)), mean, (var + eps).rsqrt()


LIBRARY = torch.library.Library("npu", "IMPL")
for _kernel in (
    fused_infer_attention_score,
    prompt_flash_attention,
    fusion_attention,
    rms_norm,
    group_norm_silu,
):
    LIBRARY.impl(f"npu_{_kernel.__name__}", _kernel, "CPU")
