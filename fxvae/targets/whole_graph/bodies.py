"""Compiles the bodies of an outlined graph, and leaves its entry graph to run op by op."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.ir.metadata import type_of
from fxvae.ir.types import body_format
from fxvae.support.progress import announce
from fxvae.targets.eager import in_place
from fxvae.targets.target import Runner


class _Compiled(torch.nn.Module):
    def __init__(self, run: Runner) -> None:
        super().__init__()
        self.forward = run


def calls_of(entry_graph: fx.GraphModule) -> dict[str, list[fx.Node]]:
    """The calls of each body, by its name."""
    calls: dict[str, list[fx.Node]] = {}
    for node in entry_graph.graph.find_nodes(op="call_module"):
        calls.setdefault(node.target, []).append(node)
    return calls


def example_inputs(call: fx.Node, inputs: Sequence[Tensor], channels_last: bool) -> list[Tensor]:
    """Make tensors like the arguments of a body's call, given the entry graph's inputs."""
    given = dict(zip(call.graph.find_nodes(op="placeholder"), inputs, strict=True))

    def example(x: fx.Node) -> Tensor:
        if x in given:
            return given[x]
        type_ = type_of(x)
        format_ = body_format(type_.ndim, channels_last)
        strides = torch.empty(type_.shape, device="meta", memory_format=format_).stride()
        where: Any = {"dtype": type_.dtype, "device": type_.device}
        return inputs[0].new_empty_strided(type_.shape, strides, **where)  # Fake, if the input is.

    return list(map(example, call.all_input_nodes))


def bodies_of(
    entry_graph: fx.GraphModule, inputs: Sequence[Tensor], channels_last: bool
) -> Iterator[tuple[str, fx.GraphModule, list[Tensor]]]:
    """Each body with its name and example inputs, to be compiled in turn."""
    calls = calls_of(entry_graph)
    for number, (name, (call, *_)) in enumerate(calls.items(), 1):
        announce(f"compiling body {number} of {len(calls)}")
        yield name, getattr(entry_graph, name), example_inputs(call, inputs, channels_last)


def compile_bodies(
    entry_graph: fx.GraphModule,
    inputs: Sequence[Tensor],
    channels_last: bool,
    compile_: Callable[[fx.GraphModule, Sequence[Tensor]], Runner],
) -> Runner:
    """Compile each body, or the whole graph if it has none."""
    if not calls_of(entry_graph):
        announce("compiling")
        return compile_(entry_graph, inputs)
    bodies = bodies_of(entry_graph, inputs, channels_last)
    return with_runners(entry_graph, {name: compile_(body, args) for name, body, args in bodies})


def with_runners(entry_graph: fx.GraphModule, runners: Mapping[str, Runner]) -> Runner:
    """Put a compiled function in place of each body, and return the runnable entry graph."""
    for name, run in runners.items():
        setattr(entry_graph, name, _Compiled(run))
    return in_place(entry_graph).forward
