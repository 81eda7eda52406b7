"""Calls from several threads, which ranks may take in different orders."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import fxvae
from fxvae.runtime.sync.call_order import CallTracker
from tests.models.decoder import Decoder, Trap, assert_exact, latent, our_warnings, split
from tests.ranks import on_ranks

#: Too much alike to be told apart by a sample.
REQUESTS = latent(), latent() + 0.01


def _attempt(decode, z):
    try:
        with torch.no_grad():
            return decode(z)
    except fxvae.MismatchError as error:
        return error


def _assert_blames_the_order(outcome):
    assert isinstance(outcome, fxvae.MismatchError)
    assert "threads" in str(outcome)
    assert "order" in str(outcome)
    assert "broadcast" not in str(outcome)


def _overlap(decode, trap, workers, order):
    """Each worker makes its request. On rank 1 the second begins while the first is under way."""
    first, second = order
    if dist.get_rank() == 0:
        return {i: workers[i].submit(_attempt, decode, REQUESTS[i]).result() for i in order}
    later, tracker = [], CallTracker.of(dist.group.WORLD)

    def begin_the_second(_):
        trap.action = None
        later.append(workers[second].submit(_attempt, decode, REQUESTS[second]))
        for _ in range(6000):
            if len(set(tracker._inside)) > 1:
                return
            threading.Event().wait(0.01)
        raise AssertionError("the second call was not noticed")

    trap.action = begin_the_second
    outcomes = {first: workers[first].submit(_attempt, decode, REQUESTS[first]).result()}
    return outcomes | {second: later[0].result()}


def _call_from_threads(decode, trap, inputs):
    rank, expected = dist.get_rank(), list(map(Decoder().decode, REQUESTS))
    crossed = (1, 0) if rank else (0, 1)
    with ThreadPoolExecutor(1, "first") as one, ThreadPoolExecutor(1, "second") as other:
        workers = one, other

        def call(worker, z):
            return workers[worker].submit(_attempt, decode, z).result()

        # One request at a time, on whichever worker, with values as far apart as the option allows.
        for worker in crossed:
            scale = {"check": 1, "trust": 1 + 1e-7 * rank, "broadcast": 1 - rank}[inputs]
            with our_warnings() as texts:
                assert_exact(call(worker, REQUESTS[0] * scale), expected[0])
            assert len(texts) == (inputs == "broadcast" and worker == crossed[0])
        if inputs != "broadcast":
            _assert_blames_the_order(call(0, latent(seed=rank)))

        for i, outcome in _overlap(decode, trap, workers, (0, 1)).items():
            assert_exact(outcome, expected[i])
        # Threads that have overlapped may be out of step later, when they no longer do.
        for i in crossed:
            _assert_blames_the_order(call(i, REQUESTS[i]))
    if inputs != "check":
        with ThreadPoolExecutor(1, "first") as one, ThreadPoolExecutor(1, "second") as other:
            for outcome in _overlap(decode, trap, (one, other), crossed).values():
                _assert_blames_the_order(outcome)

    own = torch.zeros_like(REQUESTS[1]) if rank and inputs == "broadcast" else REQUESTS[1]
    assert_exact(decode(own), expected[1])


def _under_each_option():
    with pytest.raises(fxvae.MismatchError, match='inputs="broadcast"'):  # No thread has called.
        split(Decoder().decode)(latent(seed=dist.get_rank()))
    for inputs in ("check", "trust", "broadcast"):
        trap, model = Trap(), Decoder()
        _call_from_threads(split(model.decode, inputs=inputs, compiler=trap), trap, inputs)
        with fxvae.parallelize(model, inputs=inputs, compiler=trap, timeout=120):
            _call_from_threads(model.decode, trap, inputs)


def test_a_thread_gets_its_own_result_or_an_error_that_names_the_order():
    on_ranks(2, _under_each_option, seconds=240)
