"""Runs a function on real gloo ranks over loopback, with a timeout.

The first trace in a process costs seconds, so the processes are kept for the next test. Each call
still gets a new process group, and none of the traces, warnings or random state of the last.
"""

import contextlib
import datetime
import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from fxvae.support.once import WARNED

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


class _Process:
    """Runs one job after another, until it is ended or the test run is."""

    def __init__(self):
        self.pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
        with contextlib.chdir(Path(__file__).parents[1]):  # The server imports from there.
            self._process.start()
        theirs.close()

    def end(self):
        self._process.kill()
        self._process.join(10)
        self.pipe.close()


_pool = []


def on_ranks(ranks, function, *args, seconds=300, may_die=(), fresh=False):
    """Return what ``function(*args)`` returns on each rank, under ``no_grad``.

    ``function`` must be defined at the top level of a module. Ranks in ``may_die`` give None if
    they end without an answer. With those, or with ``fresh``, the processes serve this call alone.
    That is for a function that needs an unused process, or leaves it changed or stalled.
    """
    fresh = fresh or bool(may_die)
    processes, is_reusable = [], False
    with tempfile.TemporaryDirectory() as folder:
        try:
            while len(processes) < ranks:
                processes.append(_pool.pop(0) if _pool and not fresh else _Process())
            call = pickle.dumps((function, args))
            for rank, process in enumerate(processes):
                place = rank, ranks, folder, seconds
                process.pipe.send((place, dict(os.environ), Path.cwd(), call, fresh))
            answers = _answers([each.pipe for each in processes], seconds, may_die)
            if not fresh:
                # Only now, so that no rank closes the group while another still uses it.
                for process in processes:
                    process.pipe.send("leave")
                _answers([each.pipe for each in processes], seconds)
                is_reusable = True
            return answers
        finally:
            if is_reusable:
                _pool[:0] = processes
            else:
                for process in processes:
                    process.end()


def _answers(pipes, seconds, may_die=()):
    """Wait for each rank's answer, and fail at the first error."""
    answers, waiting, deadline = [None] * len(pipes), set(pipes), time.monotonic() + seconds
    while waiting:
        ready = wait(waiting, max(deadline - time.monotonic(), 0))
        assert ready, f"no answer in {seconds} s"
        for pipe in ready:
            waiting.remove(pipe)
            rank = pipes.index(pipe)
            try:
                answers[rank], error = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionResetError):
                assert rank in may_die, f"rank {rank} died"
            else:
                assert not error, f"rank {rank} failed:\n{error}"
    return answers


def _serve(pipe):
    while True:
        try:
            place, environment, folder, call, is_last = pipe.recv()
        except EOFError:
            return
        os.environ.clear()
        os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
        os.chdir(folder)
        _reply(pipe, _run, place, call)
        if is_last:
            return
        pipe.recv()
        _reply(pipe, _forget)


def _reply(pipe, function, *args):
    """Plain pickle copies a tensor, where the pipe's own would share it with this process."""
    try:
        reply = pickle.dumps((function(*args), None))
    except BaseException:
        reply = pickle.dumps((None, traceback.format_exc()))
    pipe.send_bytes(reply)


def _run(place, call):
    rank, ranks, folder, seconds = place
    function, args = pickle.loads(call)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, ranks, rank)
    with torch.no_grad(), warnings.catch_warnings():
        return function(*args)


def _forget():
    if dist.is_initialized():
        dist.destroy_process_group()
    torch.compiler.reset()
    WARNED.clear()
    gc.collect()  # Compiled code and prepared weights last until nothing refers to them.
