"""Ranks that fail, die, stall or compile alone."""

import gc
import os
import signal
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from accelerate.hooks import ModelHook, add_hook_to_module

import fxvae
from tests.models.decoder import Decoder, Trap, assert_split_and_exact, latent, split, within
from tests.ranks import on_ranks

TIMEOUT = 2
#: What a busy machine may add to a wait. The group's own timeout is far longer.
SLACK = 15


def _fail_to_compile():
    model, z, failures = Decoder(), latent(), [dist.get_rank() == 1]

    def compiler(module, inputs):
        if failures and failures.pop():
            raise NotImplementedError("no kernel")
        return module.forward

    decode = split(model.decode, compiler=compiler)
    if dist.get_rank() == 1:
        expected = pytest.raises(fxvae.CompilerError, match="no kernel")
    else:
        expected = pytest.raises(fxvae.RankFailedError, match=r"Rank 1 failed: Comp.*no kernel")
    with expected as caught:
        decode(z)
    assert not isinstance(caught.value, torch.OutOfMemoryError)
    assert_split_and_exact(decode, model.decode(z), z)


def _assert_freed(references):
    """Gloo's worker thread lets go of a buffer a moment after the wait for it has ended."""
    deadline = time.monotonic() + SLACK
    while any(reference() is not None for reference in references):
        assert time.monotonic() < deadline, "the error holds on to an activation"
        time.sleep(0.001)


def _raise_in_the_graph():
    model, z, trap, held = Decoder(), latent(), Trap(), []

    def run_out_of_memory(received):
        held.append(weakref.ref(received))
        raise torch.OutOfMemoryError("no room")

    decode = split(model.decode, compiler=trap, inputs="broadcast")
    decode(z)
    gc.disable()
    for after in range(1, trap.collectives + 1):
        trap.after = after
        trap.action = run_out_of_memory if dist.get_rank() == 1 else None
        expected = torch.OutOfMemoryError if trap.action else fxvae.RankFailedError
        with within(SLACK), pytest.raises(expected, match="no room") as caught:
            decode(z)
        assert isinstance(caught.value, torch.OutOfMemoryError)
        assert caught.value.__traceback__
        _assert_freed(held)
        trap.action = None
        assert_split_and_exact(decode, model.decode(z), z)


def _raising(error):
    def action(*_):
        raise error

    return action


def _fail_in_two_ways():
    """No rank may take this for a lack of memory, or it would retry alone."""
    model, z, trap, rank = Decoder(), latent(), Trap(), dist.get_rank()
    decode = split(model.decode, compiler=trap)
    trap.action = [None, _raising(torch.OutOfMemoryError()), _raising(ValueError("bug"))][rank]
    with pytest.raises(ValueError if rank == 2 else fxvae.RankFailedError, match="bug") as caught:
        decode(z)
    assert not isinstance(caught.value, torch.OutOfMemoryError)


def _miss_the_memory_limit():
    error = fxvae.MemoryLimitError("too low", smallest=123)
    compiler = _raising(error) if dist.get_rank() == 1 else Trap()
    with pytest.raises(fxvae.MemoryLimitError, match="too low") as caught:
        split(Decoder().decode, compiler=compiler)(latent())
    assert caught.value.smallest == 123


def _find_no_room_for_the_weights():
    model, z = Decoder(), latent()
    expected, hook = model.decode(z), ModelHook()
    hook.execution_device = "cpu"
    add_hook_to_module(model, hook)
    fxvae.parallelize(model, compiler="eager", timeout=120)
    if dist.get_rank() == 1:
        hook.pre_forward = _raising(torch.OutOfMemoryError("no room"))
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        model.decode(z)
    vars(hook).pop("pre_forward", None)
    assert_split_and_exact(model.decode, expected, z)


def _be_interrupted():
    model, z, trap, is_hit = Decoder(), latent(), Trap(), dist.get_rank() == 1
    when_compiling = [is_hit]

    def press_ctrl_c(*_):
        signal.raise_signal(signal.SIGINT)

    def compiler(module, inputs):
        if when_compiling and when_compiling.pop():
            press_ctrl_c()
        return trap(module, inputs)

    def assert_all_stop():
        named = "Rank 1 failed: it was interrupted by KeyboardInterrupt"
        others = pytest.raises(fxvae.RankFailedError, match=named)
        with within(60), pytest.raises(KeyboardInterrupt) if is_hit else others:
            decode(z)
        trap.action = None
        assert_split_and_exact(decode, model.decode(z), z)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    decode = split(model.decode, compiler=compiler)
    assert_all_stop()
    for after in (1, trap.collectives):
        trap.action, trap.after = press_ctrl_c if is_hit else None, after
        assert_all_stop()


def _fail_in_each_way():
    _fail_to_compile()
    _fail_in_two_ways()
    _miss_the_memory_limit()
    _find_no_room_for_the_weights()
    _be_interrupted()
    _raise_in_the_graph()


def test_an_error_or_interrupt_on_one_rank_is_raised_on_all_and_frees_its_memory_and_the_group():
    on_ranks(3, _fail_in_each_way, seconds=240, fresh=True)


def _kill(received=None):
    os.kill(os.getpid(), signal.SIGKILL)


def _stall(received):
    time.sleep(TIMEOUT + SLACK / 2)
    _kill()


def _lose_a_rank(action, after):
    model, z, trap = Decoder(), latent(), Trap()
    split(model.decode)(z)
    decode = split(model.decode, compiler=trap, timeout=TIMEOUT)
    decode(z)
    if dist.get_rank() == 1:
        trap.action, trap.after = action, after
        if not after:
            action()
    for _ in range(2):
        with within(TIMEOUT + SLACK), pytest.raises(fxvae.MissingRankError) as caught:
            decode(z)
    return str(caught.value)


@pytest.mark.parametrize(
    ("ranks", "action", "after"),
    [
        pytest.param(2, _kill, 1, id="killed in the graph"),
        pytest.param(2, _kill, 0, id="killed between calls", marks=pytest.mark.slow),
        pytest.param(4, _kill, 1, id="killed, among four", marks=pytest.mark.slow),
        pytest.param(2, _stall, 1, id="stalled in the graph", marks=pytest.mark.slow),
    ],
)
def test_the_others_raise_when_a_rank_is_lost(ranks, action, after):
    messages = on_ranks(ranks, _lose_a_rank, action, after, seconds=240, may_die=[1])
    assert all(message.startswith("Rank") for message in messages if message)
    assert sum(message is None for message in messages) == 1


def _compile_alone():
    model, z, is_slow = Decoder(), latent(), dist.get_rank() == 1
    split(model.decode)(z)

    def compiler(module, inputs):
        time.sleep(2.5 * TIMEOUT * is_slow)
        return module.forward

    assert_split_and_exact(
        split(model.decode, compiler=compiler, timeout=TIMEOUT), model.decode(z), z
    )

    @torch.compiler.assume_constant_result
    def trace_slowly():
        time.sleep(2.5 * TIMEOUT * is_slow)
        return 1.0

    is_slow = False
    decode = split(lambda z: model.decode(z, trace_slowly()), timeout=TIMEOUT)
    decode(z)
    if is_slow := dist.get_rank() == 1:
        torch.compiler.reset()
    assert_split_and_exact(decode, model.decode(z), z)

    # Dynamo has seen two shapes on one rank, and one on the other: only one graph is symbolic.
    is_slow, z = False, latent(11, 8)
    if dist.get_rank() == 0:
        torch.compiler.reset()
    assert_split_and_exact(decode, model.decode(z), z)


def test_a_rank_may_compile_alone_and_for_longer_than_the_timeout():
    on_ranks(2, _compile_alone, seconds=240)
