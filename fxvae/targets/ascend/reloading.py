"""Lets a graph outlive an abort. GE and ACL graphs hold the communicator, which that destroys."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from fxvae.ir.ops import is_collective
from fxvae.support._torch.distributed import ABORTS, backend_of, group_named, open_hccl
from fxvae.targets.target import Runner


def groups_of(graph: fx.Graph) -> list[str]:
    """Return the names of the groups that a graph's collectives run on."""
    names = (x for node in graph.nodes if is_collective(node) for x in node.args[-1:])
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


class Reloading:
    """Runs what ``load`` returns, and loads it again once one of some groups has been aborted."""

    def __init__(self, load: Callable[[], Runner], groups: Sequence[str]) -> None:
        self._load, self._groups = load, groups
        self._loaded_after, self._run = self._aborts(), load()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if (aborts := self._aborts()) != self._loaded_after:
            for name in self._groups:
                open_hccl(backend_of(group_named(name), torch.device("npu")))
            self._run, self._loaded_after = self._load(), aborts
        return self._run(*inputs)

    def _aborts(self) -> list[int]:
        return [ABORTS[name] for name in self._groups]
