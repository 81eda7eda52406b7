"""Wan's own generate.py, pipeline, sampler and VAE, with stand-ins for CUDA, T5 and the DiT."""

import runpy
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fxvae.frameworks.wan import _SplitVae, main
from tests.ranks import on_ranks
from tests.splitting import relative_error
from tests.upstream.frameworks.common import as_under_torchrun, repository, split_over


class Denoiser(torch.nn.Module):
    def forward(self, latents, **_):
        return [latents[0].sin()]


class OnCpu:
    """Stands for the module torch, in a pipeline that names its device "cuda:0"."""

    def __getattr__(self, name):
        return (lambda _: torch.device("cpu")) if name == "device" else getattr(torch, name)


def as_wan_2_1(wan):
    from wan.modules import vae

    narrow = vae.WanVAE_(4, 16, num_res_blocks=1, temperal_downsample=[False, True, True])
    vae._video_vae = lambda **_: narrow
    wan.configs.SIZE_CONFIGS["832*480"] = 80, 48
    return wan.text2video, "cache_video", "--task t2v-1.3B --size 832*480"


def as_wan_2_2(wan):
    from wan.modules import vae2_2

    narrow = vae2_2.WanVAE_(4, 4, 48, num_res_blocks=1, temperal_downsample=[False, True, True])
    vae2_2._video_vae = lambda **_: narrow
    wan.configs.SIZE_CONFIGS["1280*704"] = 192, 96
    return wan.textimage2video, "save_video", "--task ti2v-5B --size 1280*704"


def generate(root, folder, is_split):
    _, size = as_under_torchrun()
    sys.path.insert(0, str(root))
    for name in ("dashscope", "decord", "librosa"):
        sys.modules[name] = mock.Mock(__spec__=mock.Mock())
    for name in ("set_device", "current_device", "synchronize"):
        setattr(torch.cuda, name, lambda *_: 0)
    dist.init_process_group = lambda **_: None
    import wan.utils.utils

    torch.manual_seed(0)
    pipeline, saver, task = (as_wan_2_1 if root.name == "Wan2.1" else as_wan_2_2)(wan)
    pipeline.torch, pipeline.T5EncoderModel = OnCpu(), mock.Mock()
    pipeline.WanModel = mock.Mock(from_pretrained=lambda _: Denoiser())
    setattr(wan.utils.utils, saver, save := mock.Mock())
    command = f"{task} --frame_num 9 --sample_steps 2 --base_seed 1"
    arguments = [str(root / "generate.py"), "--ckpt_dir", str(folder), *command.split()]
    if is_split:
        with split_over(size):
            main(arguments)
        pipelines = {
            name for name, x in vars(wan).items() if _SplitVae in getattr(x, "__mro__", ())
        }
        assert pipelines == {x for x in vars(wan) if x.startswith("Wan")} - {"WanVaceMP"}
    else:
        sys.argv[:] = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    return [call.kwargs["tensor"] for call in save.call_args_list]


@pytest.mark.parametrize("name", ["Wan2.1", "Wan2.2"])
def test_all_ranks_decode_and_the_first_saves_the_same_video(tmp_path, name):
    root = repository(name)
    ((expected,),) = on_ranks(1, generate, root, tmp_path, False, fresh=True)
    (actual,), *others = on_ranks(3, generate, root, tmp_path, True, fresh=True)
    assert others == [[], []]
    assert relative_error(actual, expected) < 1e-4
