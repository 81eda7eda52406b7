"""Runs a function on real gloo ranks over loopback, with a timeout."""

import datetime
import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

# Importing these takes longer than most tests, so ranks fork from a server that has them.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch._dynamo", "diffusers.models.autoencoders", "fxvae.backend", "pytest", "tests.zoo"]
)


def on_ranks(ranks, function, *args, seconds=300, may_die=()):
    """Return what ``function(*args)`` returns on each rank, under ``no_grad``.

    ``function`` must be defined at the top level of a module. Ranks in ``may_die`` give None if
    they end without an answer.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = ranks, folder, dict(os.environ), seconds, function, args
        processes = [_CONTEXT.Process(target=_main, args=(rank, *job)) for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + seconds
            while any(p.is_alive() for p in processes) and not any(folder.glob("*.error")):
                assert time.monotonic() < deadline, f"no answer in {seconds} s"
                time.sleep(0.05)
        finally:
            for process in filter(lambda p: p.pid, processes):
                process.kill()
                process.join(10)
        errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, f"rank {errors[0].stem} failed:\n{errors[0].read_text()}"
        answers = [folder / f"{rank}.answer" for rank in range(ranks)]
        dead = {rank for rank, answer in enumerate(answers) if not answer.exists()}
        assert dead <= set(may_die), f"ranks {sorted(dead)} died"
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in answers]


def _main(rank, ranks, folder, environment, seconds, function, args):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # As in conftest.py.
    try:
        timeout = datetime.timedelta(seconds=seconds)
        dist.init_process_group("gloo", f"file://{folder}/store", timeout, ranks, rank)
        with torch.no_grad():
            answer = function(*args)
        (folder / f"{rank}.answer").write_bytes(pickle.dumps(answer))
    except BaseException:
        (folder / f"{rank}.tmp").write_text(traceback.format_exc())
        (folder / f"{rank}.tmp").rename(folder / f"{rank}.error")
