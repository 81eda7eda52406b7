"""Runs one rank of many on one device, with real collectives and the right result.

All ranks first run simulated, and what the others send to this one is recorded. In the rank's own
graph, each collective then gets those messages as its input, and runs on a group of one.
"""

from functools import partial
from itertools import cycle

import torch
from torch import Tensor, fx

from fxvae.driver.plan import lower_rank
from fxvae.ir.metadata import info_of
from fxvae.runtime.simulator import run_in_lockstep, with_simulated_collectives

_ops = torch.ops._c10d_functional
ALL_TO_ALL, ALL_GATHER = COLLECTIVES = (
    _ops.all_to_all_single.default,
    _ops.all_gather_into_tensor.default,
)

#: For each replay, the functions from what its rank sends to what it receives, round and round.
_tapes = []


@torch.library.custom_op("fxvae_tests::replayed", mutates_args=())
def _replayed(sent: Tensor, shape: list[int], tape: int) -> Tensor:
    return next(_tapes[tape])(sent)


_replayed.register_fake(lambda sent, shape, tape: sent.new_empty(shape))


def replay(planned, inputs, rank, group):
    """The graph of ``rank``, not yet compiled, with its collectives on ``group``."""
    _tapes.append(cycle(_record(planned, inputs, rank)))
    module = lower_rank(planned, rank, group.group_name)
    for node in _collectives(module):
        shape = list(info_of(node).type.shape)
        with module.graph.inserting_before(node):
            received = module.graph.call_function(
                torch.ops.fxvae_tests.replayed.default, (node.args[0], shape, len(_tapes) - 1)
            )
        received.meta.update(node.meta)
        alone = {ALL_TO_ALL: (shape, shape), ALL_GATHER: (1,)}[node.target]
        node.args = received, *alone, group.group_name
    module.recompile()
    return module


def _collectives(module):
    return [node for node in module.graph.nodes if node.target in COLLECTIVES]


def _record(planned, inputs, rank):
    modules = [lower_rank(planned, each) for each in range(planned.plan.grid.size)]
    recorder = _Recorder(modules.pop(rank), rank)
    ranks = [partial(with_simulated_collectives(module), *inputs) for module in modules]
    ranks.insert(rank, partial(recorder.run, *inputs))
    run_in_lockstep(ranks, planned.plan.program.device, planned.options.timeout)
    return recorder.tape


class _Recorder(fx.Interpreter):
    """Keeps only the others' messages, so that a replay still depends on what the rank computes."""

    def __init__(self, module, rank):
        self._kinds = {node: node.target for node in _collectives(module)}
        super().__init__(with_simulated_collectives(module))
        self.tape, self._rank = [], rank

    def run_node(self, node):
        received = super().run_node(node)
        if kind := self._kinds.get(node):
            sent, rank = self.env[node.args[0]], self._rank
            if kind is ALL_GATHER:
                self.tape.append(_splice(received, rank * len(sent), 0, len(sent)))
            else:
                _, receives, sends = node.args
                own = sum(receives[:rank]), sum(sends[:rank]), sends[rank]
                self.tape.append(_splice(received, *own))
        return received


def _splice(received, at, start, count):
    """The function that puts ``count`` elements of a new send buffer among the others' messages."""
    before, after = received[:at].clone(), received[at + count :].clone()
    return lambda sent: torch.cat([before, sent[start : start + count], after])
