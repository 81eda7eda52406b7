"""Each guide in one process, with a tiny model in place of its download, and the eager compiler."""

import threading
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock

import av
import diffusers
import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

import fxvae
from tests.frontend.pipelines import text_to_image
from tests.manual.pages import assert_same, run, run_opening
from tests.models.looping import Looping, latents
from tests.smallest import SMALLEST
from tests.tuning.rigging import favouring
from tests.workers.processes import reusing, start_workers

SD, WAN = SMALLEST["sd"], SMALLEST["wan21"]


@pytest.fixture(scope="module")
def workers():
    controller = start_workers(2)
    yield controller
    controller.close()


@pytest.fixture(autouse=True)
def _two_devices(workers, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("fxvae.runtime.devices._accelerators", lambda: [torch.device("cpu")] * 2)
    monkeypatch.setattr(fxvae, "parallelize", partial(fxvae.parallelize, compiler="eager"))
    monkeypatch.setattr(diffusers.AutoencoderKL, "from_pretrained", lambda _: SD.build())
    monkeypatch.setattr(diffusers.AutoencoderKLWan, "from_pretrained", lambda *_, **__: WAN.build())
    with reusing(workers), torch.no_grad():
        yield


def test_making_it_fit():
    ran = run_opening("memory.md", {'"512MiB"': '"400KiB"', "64, 64": "48, 16"})
    plan = ran.handle.explanation
    assert max(plan.peak_memory) <= 400 * 1024 < plan.unsplit_peak_memory
    assert_same(ran.image, SD.build().decode(ran.z).sample)


def test_several_devices_from_a_script(monkeypatch):
    pipe, arguments = text_to_image()
    pipe.vae = SD.build()
    pipe.encode_prompt = lambda *_, **__: (arguments["prompt_embeds"],) * 2
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", lambda *_, **__: pipe)
    ran = run_opening("multi-gpu.md", {'dusk"': 'dusk", 64, 64, num_inference_steps=1'})
    assert ran.handle.was_split
    assert ran.image.mode == "RGB"


def test_other_models():
    upscaler = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.PixelShuffle(2))
    config = SpeechT5HifiGanConfig(
        model_in_dim=5,
        upsample_initial_channel=8,
        upsample_rates=[4],
        upsample_kernel_sizes=[8],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
        initializer_range=0.3,
    )
    vocoder = SpeechT5HifiGan(config).eval()
    calls = {upscaler: torch.randn(1, 3, 8, 6), vocoder: torch.randn(1, 20, 5)}
    expected = {model: model(x) for model, x in calls.items()}
    run("multi-gpu.md", "upscaler", upscaler=upscaler, vocoder=vocoder)
    for model, x in calls.items():
        with fxvae.observe() as seen:
            assert_same(model(x), expected[model])
        assert seen.was_split
        assert not seen.explanation.warnings
        assert expected[model].std() > 0.01


def test_serving():
    last_line = 'ThreadingHTTPServer(("127.0.0.1", 8000), Decode).serve_forever()'
    ran = run_opening(
        "serving.md",
        {
            "(1, 4, 32, 32), (1, 4, 64, 64)": "(1, 4, 8, 6)",
            last_line: 'server = ThreadingHTTPServer(("127.0.0.1", 0), Decode)',
        },
    )

    def post(z):
        connection = HTTPConnection("127.0.0.1", ran.server.server_port, timeout=60)
        connection.request("POST", "/", save({"latents": z}))
        ran.server.handle_request()
        return connection.getresponse()

    z = SD.latent(8, 6)
    expected = SD.build().decode(z).sample
    with ran.server:
        assert_same(load(post(z).read())["image"], expected)
        assert post(SD.latent(6, 6)).status == 400
    assert ran.handle.was_split
    queued = run("serving.md", "handle.submit", vae=ran.vae, denoise=torch.clone, prompts=[z, z])
    assert_same(queued.images, [expected, expected])


def test_video_out():
    ran = run_opening("video.md", {"8 * n": f"{WAN.scale} * n", "16, 24": "4, 6"})
    expected = WAN.build().decode(ran.latents).sample
    with av.open("clip.mp4") as file:
        sizes = [(frame.height, frame.width) for frame in file.decode()]
    assert sizes == [expected.shape[-2:]] * expected.shape[2]

    pieces = []
    run("video.md", "handle.stream", handle=ran.handle, latents=ran.latents, show=pieces.append)
    assert_same(torch.cat(pieces, 2), expected)


def test_progress(capsys):
    model, stop = Looping(), threading.Event()
    with fxvae.parallelize(model):
        run("video.md", "on_progress", vae=model, latents=latents(6), stop_requested=stop)
        assert capsys.readouterr().out.endswith("100%\n")
        stop.set()
        with pytest.raises(InterruptedError):
            run("video.md", "on_progress", vae=model, latents=latents(6), stop_requested=stop)


def test_the_latents_of_a_pipeline_are_unscaled_as_it_does_itself():
    vae = WAN.build()
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=8,
        ffn_dim=16,
        num_layers=0,
    )
    vae.register_to_config(latents_mean=[1.0, 2, 3, 4], latents_std=[4.0, 3, 2, 1])
    pipe = diffusers.WanPipeline(
        None, None, vae, diffusers.FlowMatchEulerDiscreteScheduler(), transformer
    )
    pipe.encode_prompt = mock.Mock(return_value=(torch.randn(1, 6, 8),) * 2)
    pipe = partial(pipe, height=32, width=32, num_frames=1, num_inference_steps=1)
    with mock.patch.object(vae, "decode", wraps=vae.decode) as decode:
        torch.manual_seed(0)
        pipe("a wave")
    torch.manual_seed(0)
    ran = run("video.md", "latents_mean", pipe=pipe, prompt="a wave", vae=vae)
    assert_same(ran.latents, decode.call_args.args[0])


def test_finding_out_whether_it_helps():
    vae, z = SD.build(), SD.latent(8, 8)
    assert run("measuring.md", "fxvae.explain", vae=vae, z=z).plan.world_size == 8
    with fxvae.parallelize(vae, devices="all"):
        assert run("measuring.md", "fxvae.observe", vae=vae, z=z).seen.was_split


class OneLayerEach(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder, self.encoder = nn.Conv2d(4, 3, 3), nn.Conv2d(3, 4, 3)

    def decode(self, z):
        return self.decoder(z)

    def encode(self, x):
        return self.encoder(x)


def test_tuning(capsys):
    with favouring(hide_exchanges=True):
        ran = run("measuring.md", "handle.tune", vae=OneLayerEach())
    assert ran.handle.was_split
    assert capsys.readouterr().out.count("untuned") == 2


def test_finding_a_wrong_result(capsys):
    run_opening("debugging.md")
    assert capsys.readouterr().out.startswith("Every node agrees")
    assert "up_blocks" in Path("diff.html").read_text("utf-8")
