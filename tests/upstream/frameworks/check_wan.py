"""Wan 2.1's own generate.py, pipeline, sampler and VAE, with stand-ins for CUDA, T5 and the DiT."""

import runpy
import sys
from unittest import mock

import torch
import torch.distributed as dist

from fxvae.frameworks.wan import main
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


def generate(root, folder, is_split):
    _, size = as_under_torchrun()
    sys.path.insert(0, str(root))
    sys.modules["dashscope"] = mock.Mock()
    for name in ("set_device", "current_device", "synchronize"):
        setattr(torch.cuda, name, lambda *_: 0)
    dist.init_process_group = lambda **_: None
    import wan.utils.utils
    from wan import text2video
    from wan.modules import vae

    torch.manual_seed(0)
    narrow = vae.WanVAE_(4, 16, num_res_blocks=1, temperal_downsample=[False, True, True])
    vae._video_vae = lambda **_: narrow
    text2video.torch, text2video.T5EncoderModel = OnCpu(), mock.Mock()
    text2video.WanModel = mock.Mock(from_pretrained=lambda _: Denoiser())
    wan.utils.utils.cache_video = save = mock.Mock()
    wan.configs.SIZE_CONFIGS["832*480"] = 80, 48
    command = "--task t2v-1.3B --size 832*480 --frame_num 9 --sample_steps 2 --base_seed 1"
    arguments = [str(root / "generate.py"), "--ckpt_dir", str(folder), *command.split()]
    if is_split:
        with split_over(size):
            main(arguments)
    else:
        sys.argv[:] = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    return [call.kwargs["tensor"] for call in save.call_args_list]


def test_all_ranks_decode_and_the_first_saves_the_same_video(tmp_path):
    root = repository("Wan2.1")
    ((expected,),) = on_ranks(1, generate, root, tmp_path, False)
    (actual,), *others = on_ranks(3, generate, root, tmp_path, True)
    assert others == [[], []]
    assert relative_error(actual, expected) < 1e-4
