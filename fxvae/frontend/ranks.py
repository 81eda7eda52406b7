"""The ranks that a call's graphs and chunks are handed to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxvae.capture.trace import DynamoGraph
from fxvae.frontend.chunk_size import room_for_chunk
from fxvae.frontend.compiled_function import CompiledFunction, real_state
from fxvae.frontend.replay import Replay
from fxvae.frontend.tiling import tiling_hints
from fxvae.options import Options
from fxvae.runtime.observation import remark
from fxvae.runtime.state import State
from fxvae.runtime.sync.groups import find_group
from fxvae.support.group_info import GroupInfo


class Ranks(ABC):
    """Takes what a call has been divided into. The ranks may be real, simulated or only planned."""

    #: Whether calls will follow, for which the model and its guards should be set up.
    keeps_replays = False
    #: Whether they hand out frames early, so that any causal model is worth a replay.
    wants_pieces = False
    #: Whether the model's Python runs in each call, which a deferred call needs.
    runs_python = True

    @abstractmethod
    def compile(self, graph: DynamoGraph, options: Options) -> Callable[..., list[Any]]:
        """Return the function that stands in for one of Dynamo's graphs."""

    @abstractmethod
    def replay(self, replay: Replay, options: Options) -> Any:
        """Return the result of a call on a long clip."""

    @abstractmethod
    def group(self, options: Options) -> GroupInfo:
        """Return this process's place among the ranks."""

    @abstractmethod
    def state(self, options: Options) -> State:
        """Return what serves the tensors that stay sharded between graphs."""

    @abstractmethod
    def remark(self, lines: Sequence[str]) -> None:
        """Add lines to the notes of the call's explanation."""

    def room_for_chunk(self, options: Options, device: torch.device) -> int:
        """Return the bytes that a chunk of several passes may take, on all ranks together."""
        return room_for_chunk(options, device, self.group(options))

    def obstacle(self) -> str | None:
        """Return why these ranks take no replay, if they do not."""
        return None

    def traced(self, function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
        """Put a function under Dynamo."""
        return torch.compile(function, backend=backend, dynamic=False)


class RealRanks(Ranks):
    """The ranks that the option ``group`` names."""

    keeps_replays = True

    def compile(self, graph: DynamoGraph, options: Options) -> Callable[..., list[Any]]:
        return CompiledFunction(graph, options, tiling_hints(graph.module))

    def replay(self, replay: Replay, options: Options) -> Any:
        return replay.run(options)

    def group(self, options: Options) -> GroupInfo:
        return find_group(options.group)

    def state(self, options: Options) -> State:
        return real_state(find_group(options.group), options)

    def remark(self, lines: Sequence[str]) -> None:
        remark(lines)
