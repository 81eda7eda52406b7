"""Real processes. Each costs an import of torch and diffusers, so there are few."""

import os
import shutil
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from fxvae import observe
from fxvae.cli.flags import RunFlags, SplitFlags
from fxvae.cli.launch.job import Job
from fxvae.cli.launch.ranks import Ranks
from fxvae.runtime import devices
from fxvae.support._torch.distributed import standalone_group
from tests.zoo import ZOO


def test_started_ranks_match_one_device(fxvae, saved):
    case = ZOO["tiny"]
    torch.save(z := case.latent(7, 5), "z.pt")
    flags = "--ranks 2 --check --compiler eager --device cpu --inputs broadcast"
    with observe() as seen:
        result = fxvae(f"decode z.pt -m {saved('tiny')} -o a.npy {flags}")
    assert seen.was_split  # This process has made the call.
    expected = case.decode(case.build(), z).detach() / 2 + 0.5
    torch.testing.assert_close(torch.from_numpy(np.load("a.npy")), expected)
    for label in ("2 on cpu", "compile", "split", "one device", "error"):
        assert label in result.stdout


def test_failure_in_a_started_rank_is_one_line(refused, saved, capfd, monkeypatch):
    monkeypatch.setattr(Job, "needs_all_to_call", lambda *_: True)
    shutil.copytree(saved("tiny"), "vae")
    os.truncate("vae/diffusion_pytorch_model.safetensors", 1000)
    line = refused("decode -m vae --size 16x16 --ranks 2 --device cpu -o a.png")
    assert "Cannot load the weights of vae" in line
    assert "Traceback" not in capfd.readouterr().err


def test_one_ranks_bad_input_is_reported_on_all_under_torchrun(saved):
    """Only the first rank checks the output, as the others may be on another machine."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )
    torchrun = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
    }
    arguments = ["decode", "-m", saved("tiny"), "-o", "gone/a.png", "--timeout", "120"]
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "fxvae", *arguments],
            env=os.environ | torchrun | {"RANK": rank, "LOCAL_RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    for rank in ranks:
        (line,) = rank.communicate(timeout=180)[1].splitlines()
        assert "Cannot write gone/a.png" in line
        assert rank.returncode == 1
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("kind", "backend"), [("cuda", "cpu:gloo,cuda:nccl"), ("npu", "hccl")])
def test_each_rank_claims_its_device_before_joining(kind, backend, monkeypatch):
    """Checks the order of calls only: no accelerator takes part."""
    calls = mock.Mock()
    monkeypatch.setattr("fxvae.targets.ascend.vendor.require_npu", calls.require_npu)
    monkeypatch.setattr(devices, "torch", mock.Mock(get_device_module=lambda _: calls))
    monkeypatch.setattr(devices, "_count", lambda _: 2)
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 5, 8)]))
    monkeypatch.setattr(dist, "init_process_group", calls.join)
    monkeypatch.setattr(devices, "set_default_backend", mock.Mock())
    monkeypatch.setattr("fxvae.runtime.sync.groups.find_group", calls.find_group)
    for name, value in {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    Ranks(SplitFlags(None, {}), RunFlags(kind, check=False, seed=0))._join()
    assert calls.mock_calls[-3:-1] == [
        mock.call.set_device(1),
        mock.call.join(backend, timeout=mock.ANY, world_size=8, rank=5, store=mock.ANY),
    ]
    assert calls.require_npu.called == (kind == "npu")


@pytest.mark.parametrize("backends", ["gloo", "cpu:gloo"])
def test_a_group_has_a_default_backend_however_it_is_named(backends):
    """That of NPUs is named without a device, as "hccl"."""
    group = standalone_group(backends, dist.HashStore(), [0], 0, "alone", timedelta(seconds=60))
    try:
        assert group.name() == "gloo"
    finally:
        dist.destroy_process_group(group)
