"""Runs the graphs of all ranks in one process.

Each rank is a thread, so that compiled graphs can meet in a collective too. Only one runs at a
time, from one collective to the next, with its own state of the random number generator.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.errors import PlanError
from fxvae.runtime.rng import random_state, set_random_state
from fxvae.support._torch.distributed import functional_collectives as collectives

_this_thread = threading.local()


class _Lockstep:
    """Lets simulated ranks take turns, and exchange their buffers at each collective."""

    def __init__(self, ranks: int, device: torch.device, timeout: float) -> None:
        self.states = [random_state(device)] * ranks
        self.barrier = threading.Barrier(ranks, timeout=timeout * ranks)
        self._device = device
        self._turn = threading.Lock()
        self._posted: list[Sequence[Tensor] | None] = [None] * ranks

    def take_turn(self, rank: int) -> None:
        self._turn.acquire()
        set_random_state(self._device, self.states[rank])

    def end_turn(self, rank: int) -> None:
        self.states[rank] = random_state(self._device)
        self._turn.release()

    def swap(self, rank: int, messages: Sequence[Tensor] | None) -> list[Tensor]:
        """Post a message for each rank, or None when done, and return those for this one."""
        with self._waiting(rank):
            self._posted[rank] = messages
            self.barrier.wait()
            posted = list(self._posted)
            self.barrier.wait()
        if len({each is None for each in posted}) > 1:
            raise PlanError("Some ranks finished while others wait in a collective.")
        return [each[rank] for each in posted if each is not None]

    @contextmanager
    def _waiting(self, rank: int) -> Iterator[None]:
        self.end_turn(rank)
        try:
            yield
        finally:
            self.take_turn(rank)


def _exchange(messages: Sequence[Tensor], expected: Sequence[int]) -> Tensor:
    received = _this_thread.lockstep.swap(_this_thread.rank, messages)
    counts = [len(message) for message in received]
    if counts != list(expected):
        raise PlanError(f"Rank {_this_thread.rank} expects {expected} elements, but gets {counts}.")
    return torch.cat(received)


@torch.library.custom_op("fxvae::simulated_all_to_all", mutates_args=())
def _all_to_all(buffer: Tensor, receives: list[int], sends: list[int]) -> Tensor:
    return _exchange(buffer.split(sends), receives)


@torch.library.custom_op("fxvae::simulated_all_gather", mutates_args=())
def _all_gather(buffer: Tensor, ranks: int) -> Tensor:
    return _exchange([buffer] * ranks, [len(buffer)] * ranks)


@torch.library.custom_op("fxvae::simulated_all_reduce", mutates_args=())
def _all_reduce(buffer: Tensor, operation: str) -> Tensor:
    ranks = _this_thread.lockstep.barrier.parties
    return _exchange([buffer] * ranks, [len(buffer)] * ranks).view(ranks, *buffer.shape).sum(0)


_all_reduce.register_fake(lambda buffer, operation: torch.empty_like(buffer))
_all_to_all.register_fake(lambda buffer, receives, sends: buffer.new_empty(sum(receives)))
_all_gather.register_fake(lambda buffer, ranks: buffer.new_empty(len(buffer) * ranks))

_SIMULATED_OPS = {
    collectives.all_reduce.default: torch.ops.fxvae.simulated_all_reduce.default,
    collectives.all_to_all_single.default: torch.ops.fxvae.simulated_all_to_all.default,
    collectives.all_gather_into_tensor.default: torch.ops.fxvae.simulated_all_gather.default,
}


def with_simulated_collectives(module: fx.GraphModule) -> fx.GraphModule:
    """Change a rank's graph so that it needs no process group, only :func:`run_in_lockstep`."""
    for node in list(module.graph.nodes):
        if node.target in _SIMULATED_OPS:
            node.target, node.args = _SIMULATED_OPS[node.target], node.args[:-1]
        elif node.target is collectives.wait_tensor.default:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    module.recompile()
    return module


def run_in_lockstep(
    ranks: Sequence[Callable[[], Any]], device: torch.device, timeout: float
) -> list[Any]:
    """Call each rank's function, and return what each returned."""
    lockstep = _Lockstep(len(ranks), device, timeout)
    failures: list[BaseException] = []

    def run(rank: int) -> Any:
        _this_thread.lockstep, _this_thread.rank = lockstep, rank
        lockstep.take_turn(rank)
        try:
            with torch.no_grad():
                result = ranks[rank]()
            lockstep.swap(rank, None)
            return result
        except BaseException as error:
            failures.append(error)
            lockstep.barrier.abort()
        finally:
            lockstep.end_turn(rank)

    with ThreadPoolExecutor(len(ranks), "fxvae-rank") as pool:
        try:
            results = list(pool.map(run, range(len(ranks))))
        finally:
            lockstep.barrier.abort()  # On an interrupt, each rank stops at its next collective.
    set_random_state(device, lockstep.states[0])
    if failures:
        raise failures[0]
    return results
