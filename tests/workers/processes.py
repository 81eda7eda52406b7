import time
from contextlib import contextmanager
from unittest import mock

import psutil
import torch

from fxvae.options import Options
from fxvae.workers.controller import Controller


def start_workers(devices, leader_computes=True, compiler="eager"):
    return Controller.on(
        [torch.device("cpu")] * devices, leader_computes, Options(compiler=compiler)
    )


@contextmanager
def reusing(controller):
    """Make ``devices=`` take these workers and leave them running, as new ones take seconds."""
    with (
        mock.patch.object(Controller, "on", return_value=controller),
        mock.patch("fxvae.workers.controller._shared", {}),
        mock.patch.multiple(controller, close=mock.DEFAULT, dismiss=mock.DEFAULT),
    ):
        yield


def workers_of(process=None):
    children = psutil.Process(process).children()
    return [p for p in children if is_running(p) and "fxvae.workers" in " ".join(p.cmdline())]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_end(processes):
    assert processes
    deadline = time.monotonic() + 10
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline, "a worker is left"
        time.sleep(0.05)
