"""Artifacts that earlier releases wrote still run. version_1/README.md says how they were made."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fxvae
from fxvae.aot.manifest import Manifest
from fxvae.aot.reader import Portable
from tests.models.exported import assert_exact
from tests.ranks import on_ranks

VERSION_1 = Path(__file__).with_name("version_1")


def decode_both():
    image, video = (load_file(VERSION_1 / f"{name}.safetensors") for name in ("call", "video_call"))
    assert_exact(fxvae.load(VERSION_1 / "artifact")(image["z"]).sample, image["sample"])
    assert_exact(fxvae.load(VERSION_1 / "video")(video["z"]), video["sample"])
    return True


def test_an_image_and_a_video_decoder_equal_one_device():
    assert on_ranks(2, decode_both) == [True, True]


@pytest.mark.parametrize("rank", [0, 1])
def test_frames_of_the_video_share_one_stored_body(rank):
    (entry,) = Manifest.read(VERSION_1 / "video").programs
    program = Portable((VERSION_1 / "video" / entry.ranks[rank]["portable"]).read_bytes())
    nodes = program.module("", torch.device).graph.nodes
    calls = [node.target for node in nodes if node.op == "call_module"]
    assert calls == ["body_0", "body_1", "body_2", "body_3", "body_3", "body_3"]
    assert len(entry.bodies[rank]) == 4
