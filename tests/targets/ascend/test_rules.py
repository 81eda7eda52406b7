"""Models that call the NPU's fused ops are sharded, with nothing gathered but K and V."""

import pytest
import torch
import torch.nn.functional as F

import fxvae
from fxvae.errors import UnsupportedOpError
from tests.targets.ascend import reference  # noqa: F401
from tests.targets.ascend.lowering import on_npu
from tests.targets.ascend.models import lower_ranks, partitions

npu = torch.ops.npu
STRICT = {"on_unsupported": "error"}
TOKENS = 7 * 5

ATTENTION = {
    "fusion": lambda q, k, v, layout, mask: npu.npu_fusion_attention(
        q, k, v, 2, layout, atten_mask=mask, scale=0.25
    )[0],
    "prompt": lambda q, k, v, layout, mask: npu.npu_prompt_flash_attention(
        q, k, v, num_heads=2, input_layout=layout, atten_mask=mask, next_tokens=65535
    ),
    "infer": lambda q, k, v, layout, mask: npu.npu_fused_infer_attention_score(
        q, k, v, num_heads=2, input_layout=layout, atten_mask=mask, scale=0.25
    )[0],
}


def attention_block(attend, layout, masked=False):
    def block(x):
        tokens = x.flatten(2).unflatten(1, (2, 16))  # B N D S
        q = tokens.permute(0, 1, 3, 2) if layout == "BNSD" else tokens.permute(0, 3, 1, 2)
        steps = torch.arange(TOKENS, device=x.device)
        mask = (steps[:, None] + 2 * steps) % 3 == 0 if masked else None
        out = attend(q, q.sin(), q.cos(), layout, mask)
        out = out.permute(0, 1, 3, 2) if layout == "BNSD" else out.permute(0, 2, 3, 1)
        return out.reshape(x.shape)

    return block


def gain(x, *shape):
    return torch.arange(torch.Size(shape).numel(), device=x.device).to(x.dtype).view(shape).cos()


BLOCKS = {
    f"{name} {layout}": attention_block(attend, layout, masked=layout == "BSND")
    for name, attend in ATTENTION.items()
    for layout in ("BNSD", "BSND")
} | {
    "rms norm of channels": lambda x: npu.npu_rms_norm(x.permute(0, 2, 3, 1), gain(x, 32))[0],
    "rms norm across cuts": lambda x: npu.npu_rms_norm(x, gain(x, 7, 5), 1e-3)[0],
    "group norm silu": lambda x: npu.npu_group_norm_silu(x, gain(x, 32), -gain(x, 32), 4)[0],
}


def image():
    noise = torch.randn(2, 32, 7, 5, generator=torch.Generator().manual_seed(0))
    return noise.double() + torch.linspace(-1, 1, 5)


@pytest.mark.parametrize("name", BLOCKS)
def test_sharded_op_is_exact(name):
    torch.compiler.reset()
    x = image()
    result = fxvae.simulate(BLOCKS[name], x, world_size=6, grid=(3, 2), **STRICT)
    torch.testing.assert_close(result, BLOCKS[name](x), rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", BLOCKS)
def test_sharded_op_lowers(name):
    planned = partitions(BLOCKS[name], on_npu([image()]), 4, {"grid": (2, 2), **STRICT})
    (graph,) = lower_ranks(planned, [1])
    # The output's gather, after one for K and V or for the statistics.
    assert len(graph.collectives()) == (1 if name == "rms norm of channels" else 2)


def test_patches_warps_and_losses_lower():
    def block(x):
        y = F.fold(F.unfold(x.sin(), 3, 2, 2).cos(), (7, 5), 3, 2, 2)
        y = F.grid_sample(y, x[:, :2].permute(0, 2, 3, 1), align_corners=False)
        return y * (F.mse_loss(y, x) + F.smooth_l1_loss(y, x) + F.huber_loss(y, x))

    planned = partitions(block, on_npu([image()], torch.float32), 2, {"grid": (2, 1), **STRICT})
    assert lower_ranks(planned, [1])[0].collectives()


def test_a_spectrogram_is_refused_with_a_way_out():
    def block(x):
        return torch.stft(x.flatten(0, 2), 4, window=gain(x, 4), return_complex=True).abs()

    planned = partitions(block, on_npu([image()], torch.float32), 2, STRICT)
    with pytest.raises(fxvae.CompilerError, match=r"_fft_r2c.*ascend_aclgraph"):
        lower_ranks(planned, [1])


def test_a_mask_by_position_is_not_sharded():
    def causal(q, k, v, layout, mask):
        return npu.npu_prompt_flash_attention(
            q, k, v, num_heads=2, input_layout=layout, atten_mask=mask, next_tokens=0
        )

    with pytest.raises(UnsupportedOpError, match="masks by position"):
        fxvae.explain(attention_block(causal, "BNSD", True), image(), world_size=2, **STRICT)
