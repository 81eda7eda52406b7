"""Each entry point as its users call it, with two groups in a world of four."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxvae
from fxvae import targets
from fxvae.compat import (
    VAE_patch_parallel,
    get_vae_patch_parallel,
    maybe_wrap_vae_decode_with_patch_parallelism,
    parallelize_decoder,
    parallelize_encoder,
    set_vae_patch_parallel,
)
from tests.ranks import on_ranks

GROUPS = [[0, 1], [2, 3]]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv3d(2, 2, 3) for _ in range(2))

    def forward(self, x, feat_cache=None, feat_idx=None):
        for layer in self.layers:
            cache = feat_cache[feat_idx[0]]
            clip = x if cache is None else torch.cat([cache, x], 2)
            feat_cache[feat_idx[0]] = clip[:, :, -2:].clone()
            feat_idx[0] += 1
            x = layer(F.pad(clip, [1, 1, 1, 1, 3 - clip.shape[2], 0])).tanh()
        return x


class OriginalWan(nn.Module):
    """Has the methods, the arguments and the state of Wan's own VAE class."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = Stack(), Stack()

    def _frames(self, part, x):
        self._feat_map, frames = [None] * len(part.layers), []
        for index in range(x.shape[2]):
            self._conv_idx = [0]
            frame = x[:, :, index : index + 1]
            frames.append(part(frame, feat_cache=self._feat_map, feat_idx=self._conv_idx))
        self._feat_map = None
        return torch.cat(frames, 2)

    def decode(self, z, scale=(0, 1)):
        return self._frames(self.decoder, z / scale[1] + scale[0])

    def encode(self, x, scale=(0, 1)):
        return (self._frames(self.encoder, x) - scale[0]) * scale[1]


def check(vae, method, *args):
    """Each group has an input of its own."""
    generator = torch.Generator().manual_seed(dist.get_rank() // 2)
    x = torch.randn(1, 2, 3, 6, 5, generator=generator)
    with fxvae.observe() as seen:
        actual = getattr(vae, method)(x, *args)
    torch.testing.assert_close(actual, getattr(OriginalWan(), method)(x, *args))
    return seen.explanation


def _mindie():
    vae, scale, conv3d = OriginalWan(), [torch.tensor(0.5), torch.tensor(2.0)], F.conv3d
    assert get_vae_patch_parallel() is None
    forward = vae.decoder.forward
    assert set_vae_patch_parallel(vae, 2, 1, all_pp_group_ranks=GROUPS) == forward
    set_vae_patch_parallel(vae, 1, 2, all_pp_group_ranks=GROUPS, decoder_decode="encoder.forward")
    assert list(get_vae_patch_parallel().ranks) == GROUPS[dist.get_rank() // 2]
    with VAE_patch_parallel():
        assert F.conv3d is conv3d
        for method, grid in (("decode", (2, 1)), ("encode", (1, 2))):
            plan = check(vae, method, scale)
            kinds = [kind for node in plan.to_dict()["nodes"] for kind in node["collectives"]]
            assert (plan.grid, len(kinds) - kinds.count("all_to_all")) == (grid, 1)
        with fxvae.observe() as seen:
            vae.decoder(torch.ones(1, 2, 1, 4, 4), feat_cache=[None, None], feat_idx=[0])
        assert seen.was_split
    assert check(vae, "decode") is None


def _vllm_omni(group):
    asked = []

    def getter():
        asked.append(group)
        return group

    pipeline = SimpleNamespace(vae=OriginalWan())
    for target, size in ((pipeline, 1), (SimpleNamespace(), 2)):
        maybe_wrap_vae_decode_with_patch_parallelism(
            target, vae_patch_parallel_size=size, group_getter=getter
        )
    assert "decode" not in vars(pipeline.vae)
    for size in (8, 2):
        maybe_wrap_vae_decode_with_patch_parallelism(
            pipeline, vae_patch_parallel_size=size, group_getter=getter
        )
    assert not asked
    assert check(pipeline.vae, "decode").work_share == check(pipeline.vae, "decode").work_share == 1
    assert len(asked) == 1

    vae, z = OriginalWan(), torch.ones(1, 2, 2, 6, 5)
    maybe_wrap_vae_decode_with_patch_parallelism(
        SimpleNamespace(vae=vae), vae_patch_parallel_size=3, group_getter=lambda: dist.group.WORLD
    )
    with fxvae.observe() as seen:
        torch.testing.assert_close(vae.decode(z), OriginalWan().decode(z))
    assert list(map(bool, seen.explanation.work)) == [True, True, True, False]


def _distvae(group):
    vae = OriginalWan()
    parallelize_decoder(vae, group)
    parallelize_encoder(vae, vae_group=group)
    assert check(vae, "decode").world_size == check(vae, "encode").world_size == 2


def _all():
    targets.has_cpp_compiler = lambda: False  # These calls name no compiler, and Inductor is slow.
    group = [dist.new_group(ranks) for ranks in GROUPS][dist.get_rank() // 2]
    _mindie()
    _vllm_omni(group)
    _distvae(group)


def test_each_entry_point():
    on_ranks(4, _all)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"h_split": 2}, "2 ranks"),
        ({"all_pp_group_ranks": [[0], [0]]}, "of its own"),
        ({"decoder_decode": "decoder.backward"}, "no method decoder.backward"),
        ({"fa_layout": "SBH"}, "BNSD"),
        ({"w_split": 0}, "grid"),
    ],
)
def test_bad_set_ups_change_nothing(given, said):
    vae = OriginalWan()
    with pytest.raises(fxvae.FxvaeError, match=said):
        set_vae_patch_parallel(vae, **given)
    assert "decode" not in vars(vae)
    assert get_vae_patch_parallel() is None
