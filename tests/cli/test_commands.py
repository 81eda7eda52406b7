"""The commands from end to end, on one rank in this process."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from fxvae import observe
from fxvae.cli import console
from fxvae.cli.flags import SizeFlags
from fxvae.cli.io import media_in, media_out
from fxvae.cli.launch import job
from fxvae.cli.launch.comparison import full_float32
from fxvae.cli.launch.job import Job
from fxvae.cli.models import conventions
from fxvae.frontend import clips
from fxvae.frontend.levels import HostCopy
from fxvae.frontend.traces import Traces
from tests.models.looping import counting
from tests.zoo import ZOO

EAGER = "--compiler eager --device cpu"


def levels(path):
    return torch.from_numpy(np.array(Image.open(path))).movedim(-1, 0).float()


@pytest.mark.parametrize(("flag", "factor"), [("", 0.18215), ("--unscaled", 1.0)])
def test_decode_gives_the_picture_of_a_pipeline(flag, factor, fxvae, saved):
    case = ZOO["tiny" if flag else "sd"]
    z = case.latent(5, 6)
    np.save("z.npy", z[0].numpy() * factor)
    result = fxvae(f"decode z.npy -m {saved('tiny' if flag else 'sd')} -o a.png {flag} {EAGER}")
    expected = (case.decode(case.build(), z)[0].detach() / 2 + 0.5).clamp(0, 1) * 255
    torch.testing.assert_close(levels("a.png"), expected, rtol=0, atol=0.51)
    assert f"taken as {'unscaled' if flag else 'scaled'}" in result.stdout
    assert "tracing ..." in result.stderr


def test_photo_of_an_odd_size_comes_back(fxvae, saved):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (13, 18, 3), np.uint8)).save("a.png")
    model = f"-m {saved('tiny')} {EAGER}"
    assert "padded to 20x16" in fxvae(f"encode a.png -o z.safetensors --unscaled {model}").stdout
    assert "taken as unscaled" in fxvae(f"decode z.safetensors -o b.npy {model}").stdout

    vae = ZOO["tiny"].build().requires_grad_(False)
    pixels = torch.nn.functional.pad(levels("a.png")[None] / 127.5 - 1, (0, 2, 0, 3), "replicate")
    latents = vae.encode(pixels).latents
    torch.testing.assert_close(load_file("z.safetensors")["latents"], latents)
    expected = vae.decode(latents).sample[..., :13, :18] / 2 + 0.5
    torch.testing.assert_close(torch.from_numpy(np.load("b.npy")), expected)


def test_clip_comes_back_with_its_size_length_and_rate(fxvae, saved):
    media_out.write(Path("a.mp4"), torch.rand(1, 3, 4, 10, 14), fps=12)
    fxvae(f"encode a.mp4 -o z.safetensors -m {saved('ltx')} {EAGER}")
    fxvae(f"decode z.safetensors -o b.mp4 -m {saved('ltx')} {EAGER}")
    clip = media_in.read(Path("b.mp4"), SizeFlags(None, None), 3)
    assert (clip.shape, clip.fps) == ((4, 3, 10, 14), 12)


def test_a_long_video_is_written_as_it_is_decoded(fxvae, refused, saved, monkeypatch):
    """The model is causal, but has no loop over its frames."""
    case, events = ZOO["ltx2"], []
    torch.save(z := case.latent(2, 3, 6), "z.pt")
    command = f"decode z.pt --unscaled -m {saved('ltx2')} {EAGER}"
    write, wait = media_out._write_image, HostCopy.wait
    monkeypatch.setattr(media_out, "_write_image", lambda *a: events.append("w") or write(*a))
    monkeypatch.setattr(HostCopy, "wait", lambda *a: events.append("d") or wait(*a))
    assert "a-0000.png to a-0020.png, 24x16" in fxvae(f"{command} -o a.png").stdout
    assert "".join(events) == "ddw" + "wwww" + "dwwww" * 4
    expected = (case.decode(case.build(), z)[0, :, -1].detach() / 2 + 0.5).clamp(0, 1)
    torch.testing.assert_close(levels("a-0020.png"), expected * 255, atol=0.51, rtol=0)

    assert "24x16, 21 frames" in fxvae(f"{command} -o a.mp4").stdout
    assert media_in.read(Path("a.mp4"), SizeFlags(None, None), 3).shape[0] == 21
    z[:, :, 4] = 3e38
    torch.save(z, "z.pt")
    before = Path("a.mp4").read_bytes()
    assert "NaN or infinite" in refused(f"{command} -o a.mp4")
    assert Path("a.mp4").read_bytes() == before


@pytest.mark.parametrize(("name", "frames"), [("ltx", 20), ("tiny", 3)])
def test_a_video_is_read_as_it_is_encoded(name, frames, fxvae, saved, shapes):
    media_out.write(Path("a.mp4"), torch.rand(1, 3, frames, 10, 14), fps=12)
    with counting(media_in.Padded, "whole") as whole:
        fxvae(f"encode a.mp4 -o z.pt --unscaled -m {saved(name)} {EAGER}")
    assert whole.call_count == 0
    clip = media_in.read(Path("a.mp4"), SizeFlags(None, None), 3).padded_for(shapes(name))
    expected = conventions.encoder(ZOO[name].build())(clip.whole() * 2 - 1)
    torch.testing.assert_close(torch.load("z.pt"), expected, atol=1e-4, rtol=1e-4)


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with console.progress() as stage:
        stage("decoding", 0.25)
        stage("compiling")
    assert re.search("compiling.*━.*25%", capsys.readouterr().err)


@pytest.mark.parametrize("direction", ["decode", "encode"])
def test_a_long_clip_is_replayed(direction, fxvae):
    shallow = {"dim_mult": [1, 1, 1], "num_res_blocks": 0}
    replace(ZOO["wan21"], config=ZOO["wan21"].config | shallow).build().save_pretrained("vae")
    command = f"{direction} -m ./vae --size 16x16 --frames 21 --check -o a.pt {EAGER}"
    with (
        observe() as seen,
        counting(Traces, "of_call") as whole,
        counting(clips, "record") as short,
    ):
        fxvae(command)
    assert {each.role for each in seen.explanation._partitions} == {"chunk", "delivery"}
    assert whole.call_count == 0
    assert 0 < short.call_count <= 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_refuses_a_wrong_result(dtype, refused, saved, monkeypatch):
    def shifting(_, vae, *__):
        return nullcontext(lambda z: vae.decode(z).sample.roll(1, -1))

    monkeypatch.setattr(Job, "_split", shifting)
    line = refused(f"decode -m {saved('sd')} --size 16x16 --dtype {dtype} --check -o a.png")
    assert "more than rounding" in line


@pytest.mark.usefixtures("unsplit")
@pytest.mark.parametrize(("flag", "allowed"), [("--check", False), ("", True)])
def test_check_turns_tf32_off_for_both_sides(flag, allowed, fxvae, saved, monkeypatch, request):
    switches, seen, timed = (torch.backends.cudnn, torch.backends.cuda.matmul), [], job.timed

    def spy(*args, **kwargs):
        seen.extend(switch.allow_tf32 for switch in switches)
        return timed(*args, **kwargs)

    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    monkeypatch.setattr(job, "timed", spy)
    fxvae(f"decode -m {saved('sd')} --size 16x16 {flag} -o a.png")
    assert set(seen) == {allowed}
    assert all(switch.allow_tf32 for switch in switches)


def test_check_turns_hf32_off_on_an_npu(monkeypatch):
    conv, matmul = SimpleNamespace(allow_hf32=True), SimpleNamespace(allow_hf32=False)
    npu = SimpleNamespace(conv=conv, matmul=matmul)
    monkeypatch.setattr(torch, "get_device_module", lambda _: npu)
    with full_float32(SimpleNamespace(type="npu")):
        assert (conv.allow_hf32, matmul.allow_hf32) == (False, False)
    assert (conv.allow_hf32, matmul.allow_hf32) == (True, False)


def test_overflow_is_an_error(refused, saved, unsplit):
    save_file({"z": torch.full((1, 4, 4, 4), 6e4)}, "z.safetensors")
    line = refused(f"decode z.safetensors -m {saved('sd')} --dtype fp16 -o a.png")
    assert "try --dtype bfloat16" in line


def test_picture_that_the_model_leaves_empty_is_not_silent(fxvae, saved):
    result = fxvae(f"decode -m {saved('allegro')} --size 16x16 -o a.gif {EAGER}")
    assert "fxvae: warning: The model left" in result.stderr


def test_plan_reads_no_weights(fxvae, saved):
    Path("config.json").write_bytes(Path(saved("tiny"), "config.json").read_bytes())
    summary = fxvae("plan -m . --size 64x32 --grid 1x3 --json plan.json").stdout
    assert "[1, 4, 8, 16]" in summary
    assert json.loads(Path("plan.json").read_text())
    listing = fxvae("plan -m . --size 64x32 --encode --nodes").stdout
    assert "[1, 3, 32, 64]" in listing
    assert listing.count("conv") > summary.count("conv")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("decode -m wan21 -o a.png", "Did you mean 'wan2.1'?"),
        ("decode -m ./gone/vae -o a.png", "no such file or folder"),
        ("decode -m . -o a.png", "config.json"),
        ("decode -m {sd} -o a.png --ranks 4 --grid 3x1", "4"),
        ("decode -m {sd} -o a.png --compiler inducter", "inductor"),
        ("decode -m {sd} -o a.png --strided-con halo", "--strided-conv"),
        ("decode -m {sd} -o a.png --size 512", "--size"),
        ("decode -m {sd} -o a.png --size 31x16 --ranks 2", "32x16"),
        ("decode -m {sd} -o a.png --frames 5", "still images"),
        ("decode -m {ltx} -o a.mp4 --frames 4", "3 or 5"),
        ("decode -m {sd} -o a.png --device cuda --ranks 200", "a device for each rank"),
        ("decode -m {sd} -o a.png --devices cpu,cpu --ranks 3", "--devices gives 2 ranks on cpu"),
        ("decode -m {sd} -o a.png --devices cpu --device cuda", "--devices gives 1 rank on cpu"),
        ("decode -m {sd} -o a.png --devices cpu,cpu --grid 3x1", "needs 3 ranks"),
        ("encode -m {sd} -o z.pt --devices cpu,gpu", "'gpu' in devices is no device"),
        ("encode -m {sd} -o z.pt --devices ,", "names no device"),
        ("decode -m {sd} -o a.xyz", "Cannot tell a format"),
        ("decode -m {sd} -o gone/a.png", "no folder gone"),
        ("decode gone.pt -m {sd} -o a.png", "No such file"),
        ("decode -m {sd}", "--output"),
        ("encode {sd}/config.json -m {sd} -o z.pt", "as an image or a video"),
        ("encode -m {sd} -o z.png", ".safetensors"),
        ("plan -m {sd} --json gone/plan.json", "no folder gone"),
    ],
)
def test_bad_input_gets_one_line(line, cause, refused, saved):
    assert cause in refused(line.format(sd=saved("sd"), ltx=saved("ltx")))


@pytest.mark.parametrize("line", ["--help", "decode --help", "decode -m sdd -o a.png"])
def test_help_and_typos_do_not_wait_for_torch(line):
    command = [sys.executable, "-X", "importtime", "-m", "fxvae", *line.split()]
    log = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    imported = {row.rpartition("|")[2].strip() for row in log.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "diffusers"}
