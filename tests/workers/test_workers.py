"""``devices=``: an ordinary process, and the workers that it starts."""

import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from accelerate import cpu_offload
from jupyter_client.manager import run_kernel

import fxvae
from fxvae.workers import channel
from tests.models.layers import Causal
from tests.models.served import METHODS, Vae, assert_decodes, latent, plain
from tests.workers.processes import assert_end, workers_of

FAIL = channel.Channel.fail
#: It has no ``__main__`` guard, and a class of its own.
CELLS = [
    """
import dataclasses, torch, fxvae

@dataclasses.dataclass
class Picture:
    sample: torch.Tensor

GAIN = 2

@torch.library.custom_op("script::gain", mutates_args=())
def gain(x: torch.Tensor) -> torch.Tensor:
    return x * GAIN

gain.register_fake(torch.empty_like)
fxvae.register_rule(gain)(lambda x: fxvae.Local())

class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 3, 3, padding=1)

    def decode(self, z):
        return Picture(gain(self.conv(z)).tanh())

def check():
    z = torch.randn(1, 2, 12, 5)
    picture = vae.decode(z)
    assert type(picture) is Picture and handle.was_split and handle.explanation.world_size == 3
    torch.testing.assert_close(picture.sample, Own.decode(vae, z).sample)

vae = Own()
handle = fxvae.parallelize(vae, devices=["cpu"] * 3, compiler="eager", on_unsupported="error")
check()
""",
    """
vae.conv.weight.data.mul_(2)
GAIN = 3
check()
vae.load_state_dict(Own().state_dict())
check()
assert not torch.distributed.is_initialized()
""",
]


def test_a_plain_script_decodes_and_its_workers_do_not_outlive_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("".join(CELLS) + "print('ready', flush=True)\ninput()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    (temporary := tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, script], text=True, env=environment, **pipes) as parent:
        try:
            assert parent.stdout.readline() == "ready\n"
            workers = workers_of(parent.pid)
            sockets = [
                c for p in (psutil.Process(parent.pid), *workers) for c in p.net_connections()
            ]
            # Gloo has one port for each rank, and the store has none.
            assert [c.laddr.ip for c in sockets if c.status == "LISTEN"] == ["127.0.0.1"] * 3
            (store,) = temporary.glob("fxvae-*/store")
            assert store.parent.stat().st_mode & 0o777 == 0o700
        finally:
            parent.kill()
    assert len(workers) == 2
    assert_end(workers)
    assert not store.parent.exists()


@pytest.mark.slow
def test_a_notebook_decodes_with_a_class_of_its_own():
    with run_kernel(startup_timeout=120) as kernel:
        for cell in CELLS:
            reply = kernel.execute_interactive(cell, timeout=300)["content"]
            assert reply["status"] == "ok", reply
        workers = workers_of(kernel.parent.provisioner.pid)
    assert_end(workers)


def test_workers_follow_any_change_and_outlast_ctrl_c_and_are_replaced(
    monkeypatch, request, tmp_path, capfd
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    # A shell starts a background job with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    vae, z = Vae(), latent()
    handle = fxvae.parallelize(vae, devices=["cpu"] * 2, methods=METHODS, compiler="eager")
    request.addfinalizer(handle.remove)
    assert_decodes(vae, z)
    assert handle.was_split
    assert not dist.is_initialized()

    vae.up.register_forward_hook(lambda *args: args[-1] * 2)
    assert_decodes(vae, z)
    vae.out = torch.nn.Sequential(vae.out, torch.nn.Conv2d(1, 1, 3, padding=1))
    cpu_offload(vae, torch.device("cpu"))
    assert_decodes(vae, z)

    vae.failing(z, 2.0, 1)
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        vae.failing(z, 2.0, 1)
    assert_decodes(vae, z)

    with pytest.raises(fxvae.MissingRankError, match="rank 1, on cpu, exited with status 3"):
        vae.failing(z, "die", 1)
    assert_decodes(vae, z)
    assert handle.was_split

    (worker,) = workers_of()
    worker.kill()
    with pytest.raises(fxvae.MissingRankError, match="was ended by SIGKILL"):
        vae.decode(z)
    assert len(list(tmp_path.glob("fxvae-*/store"))) == 1
    handle.remove()
    assert not workers_of()
    assert not list(tmp_path.glob("fxvae-*"))
    assert "No backend" not in capfd.readouterr().err


@pytest.mark.slow
def test_dedicated_workers_end_with_a_model_that_is_dropped():
    vae = Vae()
    fxvae.parallelize(vae, devices=["cpu"] * 3, leader_computes=False, compiler="eager")
    with fxvae.observe() as seen:
        assert_decodes(vae)
    assert seen.was_split
    workers = workers_of()
    del vae
    gc.collect()
    assert_end(workers)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="This machine has an accelerator.")
def test_all_is_the_cpu_where_there_is_no_accelerator():
    vae = Vae()
    with pytest.warns(fxvae.FxvaeWarning, match="found no accelerator"):
        fxvae.parallelize(vae, devices="all", compiler="eager")
    assert_decodes(vae)
    assert not workers_of()


def resources():
    gc.collect()
    process = psutil.Process()
    sockets = len(process.net_connections("all"))
    return sockets, process.num_fds(), threading.active_count(), process.num_threads()


def test_remove_leaves_no_socket_file_or_thread():
    found = []
    for leader_computes in (True, True, False):  # The first also starts torch's own threads.
        options = {"devices": ["cpu"] * 2, "leader_computes": leader_computes, "compiler": "eager"}
        with fxvae.parallelize(vae := Vae(), **options):
            assert_decodes(vae)
        found.append(resources())
    assert found[0] == found[1] == found[2]


def test_a_stopped_worker_is_reported_once_the_timeout_has_passed_and_a_stream_can_begin_again():
    vae, clip = Causal(), torch.randn(1, 2, 3, 120, 120)
    with fxvae.parallelize(vae, devices=["cpu"] * 2, compiler="eager", timeout=2) as handle:
        stream = handle.stream()
        for _ in range(3):
            stream.decode(clip)
        (worker,) = workers_of()
        worker.suspend()
        with (
            mock.patch.object(channel.Channel, "fail", autospec=True, side_effect=FAIL) as fail,
            pytest.raises(fxvae.MissingRankError, match="rank 1 did not answer within timeout=2"),
        ):
            stream.decode(clip)
        assert fail.call_count == 1, "a second wait has begun"
        assert_end([worker])
        with pytest.raises(fxvae.InputError, match=r"reset\(\)"):
            stream.decode(clip)
        stream.reset()
        torch.testing.assert_close(stream.decode(clip), plain(vae)(clip))


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_and_an_exit_handler_can_decode(tmp_path):
    late = """
import atexit, threading
def report():
    check()
    print("decoded", flush=True)
threading.Thread(target=lambda: (threading.main_thread().join(), report())).start()
atexit.register(report)
"""
    (script := tmp_path / "script.py").write_text(CELLS[0] + late)
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert (ended.stdout, ended.stderr, ended.returncode) == ("decoded\n" * 2, "", 0)
