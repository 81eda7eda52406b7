"""Rank processes that stay up between timed runs, and sleep while another rank is timed."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from unittest import mock

import torch
import torch.distributed as dist

#: The longest wait for one command, compilation included.
SECONDS = 1800


class RankPool:
    """Each rank holds one ``worker(device)`` object, whose methods :meth:`call` runs.

    ``source`` is a folder with another release of fxvae, and ``environment`` has more variables.
    """

    def __init__(self, worker, ranks, device_type, source=None, **environment):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            args = worker, rank, ranks, device_type, f"{self._folder.name}/store", theirs
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=args))
            path = [str(source), *sys.path] if source else sys.path
            with mock.patch.object(sys, "path", path), mock.patch.dict(os.environ, environment):
                self._processes[-1].start()
            theirs.close()

    def call(self, method, *args):
        """Call a method on every rank at once, and return the answers."""
        for pipe in self._pipes:
            pipe.send((method, args))
        answers = []
        for rank, pipe in enumerate(self._pipes):
            assert pipe.poll(SECONDS), f"rank {rank} did not answer {method} in {SECONDS} s"
            failure, answer = pipe.recv()
            assert not failure, f"rank {rank} failed:\n{failure}"
            answers.append(answer)
        return answers

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join(10)
        self._folder.cleanup()


def seconds_of(work, device):
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def _serve(worker, rank, ranks, device_type, store, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    timeout = datetime.timedelta(seconds=SECONDS)
    device = torch.device(device_type, None if device_type == "cpu" else rank)
    torch.get_device_module(device).set_device(device)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, f"file://{store}", timeout, ranks, rank)
    state = worker(device)
    while pipe.poll(SECONDS):
        method, args = pipe.recv()
        try:
            pipe.send((None, getattr(state, method)(*args)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
