"""Workers that start, stall, die and are dismissed, while the device lags behind the host.

A result is complete or the call raises ``MissingRankError``, and this process lives on.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import groupby
from unittest import mock

import pytest
import torch

import fxvae
from fxvae.support._torch.distributed import backend_of, existing_groups, timeout_of
from fxvae.support.loopback import loopback_interface
from fxvae.workers import session
from tests.models.served import Vae, latent
from tests.targets.cuda.device import (
    collectives_waiting,
    opening_hangs,
    wait_until,
    waiting_communicators,
)
from tests.workers.processes import assert_end, workers_of

HOME = torch.device("cuda:0")
#: The seconds in which an error must come that needs no timeout.
PROMPTLY = 20


@pytest.fixture
def start():
    """Parallelize a new model on two devices, and return it with its handle."""
    with ExitStack() as handles, torch.no_grad():

        def start(**options):
            vae, options = Vae().to(HOME), {"compiler": "eager", **options}
            handle = fxvae.parallelize(vae, devices=["cuda:0", "cuda:1"], **options)
            return vae, handles.enter_context(handle)

        others = workers_of()
        start.workers = lambda: [each for each in workers_of() if each not in others]
        yield start


def test_the_communicator_opens_before_the_first_graph_and_on_loopback(start, log):
    (vae, _), at_compile, before = start(), [], dict(os.environ)

    def compile_(*args, compile_=session.compile_part):
        at_compile.extend(log.calls("open", process=os.getpid()))
        return compile_(*args)

    with mock.patch.object(session, "compile_part", compile_):
        vae.decode(latent().to(HOME))
    assert at_compile == log.calls("open", process=os.getpid())
    assert [call.interface for call in log.calls("open")] == [loopback_interface()] * 2
    assert not [name for name in os.environ.keys() - before.keys() if "NCCL" in name]


def test_remove_waits_for_the_device_before_it_ends_the_workers(start, log):
    (vae, handle), z = start(), latent().to(HOME)
    vae.decode(z)
    (worker,) = start.workers()
    with ThreadPoolExecutor(1) as threads:
        with collectives_waiting():
            picture = handle.submit(z)
            wait_until(waiting_communicators)
            removed = threads.submit(handle.remove)
            assert not wait([picture, removed], timeout=1).done
            assert start.workers() == [worker]
        assert picture.result(PROMPTLY).sample.shape == (1, 1, 24, 12)
        removed.result(PROMPTLY)
    assert_end([worker])
    assert len(log.calls("close", process=os.getpid())) == 1
    log.assert_matched()


@pytest.mark.parametrize("leader_computes", [True, False], ids=["computing", "dedicated"])
def test_a_worker_that_dies_after_its_reply_fails_the_call(start, log, leader_computes):
    (vae, handle), z = start(leader_computes=leader_computes), latent().to(HOME)
    vae.decode(z)
    (worker,) = start.workers()
    with collectives_waiting():
        picture = handle.submit(z)
        wait_until(lambda: waiting_communicators() == (1 if leader_computes else 2))
        assert not wait([picture], timeout=1).done
        log.assert_matched()  # So the worker has launched all of its part.
        worker.kill()
        with pytest.raises(fxvae.MissingRankError, match="on cuda:1, was ended by SIGKILL"):
            picture.result(PROMPTLY)
        wait_until(lambda: not waiting_communicators(), PROMPTLY)
    vae.decode(z)
    assert start.workers() not in ([], [worker])


def test_a_worker_that_stalls_fails_the_call_and_nccls_watchdog_keeps_out(start):
    known = existing_groups()
    (vae, _), z = start(timeout=3), latent().to(HOME)
    vae.decode(z)
    (group,) = (each for each in existing_groups() if each not in known)
    assert timeout_of(backend_of(group, HOME)).days >= 1
    (worker,) = start.workers()
    worker.suspend()
    with collectives_waiting():
        with pytest.raises(fxvae.MissingRankError, match="did not answer within timeout=3"):
            vae.decode(z)
        wait_until(lambda: not waiting_communicators(), PROMPTLY)
    assert_end([worker])


def test_a_worker_that_dies_while_the_communicator_opens_is_replaced(start, log):
    (vae, handle), z = start(), latent().to(HOME)
    with opening_hangs():
        picture = handle.submit(z)
        wait_until(lambda: log.calls("open", process=os.getpid()))
    start.workers()[0].kill()
    with pytest.raises(fxvae.MissingRankError, match="was ended by SIGKILL"):
        picture.result(PROMPTLY)
    vae.decode(z)
    assert handle.was_split
    handle.remove()
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ
    assert "fxvae-controller" not in [thread.name for thread in threading.enumerate()]


def test_two_handles_launch_their_collectives_in_one_order(start, log):
    (first, one), (second, other), z = *(start() for _ in range(2)), latent().to(HOME)
    first.decode(z)

    def communicators():
        return [name for name, _ in groupby(c.communicator for c in log.calls(process=os.getpid()))]

    for _ in ("opening", "warm"):
        with collectives_waiting():
            pictures = [one.submit(z)]
            wait_until(waiting_communicators)
            before = communicators()
            pictures.append(other.submit(z))
            assert not wait(pictures, timeout=5).done
            assert communicators() == before
        assert all(picture.result(120).sample.is_cuda for picture in pictures)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda vae: [vae.decode(z) for _ in range(20)], (first, second)))
    log.assert_matched()
