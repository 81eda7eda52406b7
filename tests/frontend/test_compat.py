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
    VllmOmniExtension,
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
            assert (plan.grid, len(kinds) - kinds.count("all_to_all")) == (grid, 3), kinds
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


class OmniVae(OriginalWan):
    """As vLLM-Omni's VAEs: it shares out tiles by itself, if the engine has told it to."""

    use_tiling, parallel_size = False, 1

    def is_distributed_enabled(self):
        return self.parallel_size > 1 and self.use_tiling

    def decode(self, z):
        assert not self.is_distributed_enabled()
        return super().decode(z)


class OmniWorker:
    """Loads its pipeline as it starts, in the steps of vLLM-Omni 0.30's worker and registry."""

    def __init__(self, ranks=1, replicas=1, make_vae=OmniVae):
        parallel = SimpleNamespace(vae_patch_parallel_size=ranks, data_parallel_size=replicas)
        self.od_config = SimpleNamespace(
            parallel_config=parallel, vae_use_tiling=False, vae_fast_path="lossless"
        )
        self.model_runner, self.make_vae = SimpleNamespace(pipeline=None), make_vae
        self.load_model(load_format="default")

    def load_model(self, load_format):
        config, vae = self.od_config, self.make_vae()
        vae.parallel_size = config.parallel_config.vae_patch_parallel_size
        config.vae_use_tiling |= vae.parallel_size > 1
        vae.use_tiling, vae.has_fused_kernels = config.vae_use_tiling, config.vae_fast_path != "off"
        self.model_runner.pipeline = nn.ModuleDict({"vae": vae})

    def decode(self, z):
        """As LTX-2's pipeline, where only the first rank decodes unless the VAE asks for all."""
        vae = self.model_runner.pipeline.vae
        return vae.decode(z) if dist.get_rank() == 0 or vae.is_distributed_enabled() else None


class ExtendedWorker(VllmOmniExtension, OmniWorker):
    """What ``worker_extension_cls`` makes."""


def _vllm_omni_workers():
    z = torch.randn(1, 2, 2, 8, 5, generator=torch.Generator().manual_seed(0))
    for ranks, working in ((1, 4), (3, 3)):
        worker = ExtendedWorker(ranks)
        with fxvae.observe() as seen:
            torch.testing.assert_close(worker.decode(z), OriginalWan().decode(z))
        assert sum(map(bool, seen.explanation.work)) == working
        assert seen.explanation.graphs == 1
        vae = worker.model_runner.pipeline.vae
        assert not vae.use_tiling
        assert not vae.has_fused_kernels


def test_vllm_omni_workers_that_cannot_share_a_decode_are_refused():
    with pytest.raises(fxvae.GroupError, match="data_parallel_size=2"):
        ExtendedWorker(replicas=2)
    with pytest.raises(fxvae.InputError, match=r"no vae\.decode"):
        ExtendedWorker(make_vae=nn.Identity)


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
    _vllm_omni_workers()
    _distvae(group)


def test_each_entry_point_splits_the_call_and_equals_one_device():
    on_ranks(4, _all, fresh=True)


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
