"""Runs Dynamo's graph at one concrete shape under the recorder."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import compress, takewhile
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.capture.inputs import (
    Group,
    Layouts,
    fake_like,
    group_key,
    layout_of,
    overlapping,
    share_memory,
)
from fxvae.capture.interpreter import NeedsValue, Tracer
from fxvae.capture.recorder import Recorder
from fxvae.capture.results import Results, Sharing, find_bases
from fxvae.capture.sharded import ShardedTensor, first_views, sharded_among
from fxvae.capture.sizes import SymbolicSizes
from fxvae.capture.strides import Strided
from fxvae.capture.subclasses import is_wrapper, unwrapped, wrapper_like
from fxvae.capture.training import TrainingRecorder
from fxvae.errors import CaptureError
from fxvae.geometry.indices import Shape
from fxvae.ir.ops import outputs_of
from fxvae.ir.program import Program
from fxvae.support._torch.autograd import watching_functions
from fxvae.support._torch.dispatch import (
    FakeTensorMode,
    OpOverload,
    constant_fake,
    tree_leaves,
)
from fxvae.support._torch.dynamo import graph_break_reason, is_weight
from fxvae.support._torch.returned import returned_nodes


class DynamoGraph:
    """One graph from Dynamo, whose sizes may be symbolic, and which can be captured at any."""

    def __init__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        resizable: bool = False,
        *,
        is_eager: bool = False,
        is_deferred: bool = False,
    ) -> None:
        """If ``resizable``, this may send Dynamo back to trace with symbolic sizes.

        With ``is_eager`` the graph is not Dynamo's, but one op that eager code has called. With
        ``is_deferred`` it has all the ops of a call that Dynamo could not trace whole.
        """
        self.module, self.is_eager = module, is_eager
        #: Why this graph is only part of the compiled function, if it is.
        self.graph_break = None if is_eager or is_deferred else graph_break_reason(module)
        found = set() if is_eager or is_deferred or self.graph_break else returned_nodes()
        #: Whether the caller gets each output. The others are stored, or cross a graph break.
        self.returned = [is_deferred or node in found for node in outputs_of(module.graph)]
        nodes = module.graph.find_nodes(op="placeholder")
        weights = list(map(is_weight, nodes, example_inputs))
        # Dynamo passes a Python float that has varied as a tensor, and calls .item() on it.
        self._numbers = [
            bool(node.users) and all(user.target == "item" for user in node.users) for node in nodes
        ]
        self._is_input = [
            isinstance(example, Tensor) and not is_number
            for example, is_number in zip(example_inputs, self._numbers, strict=True)
        ]
        # A subclass stands for several inputs, each of which has its name and its role.
        inputs = compress(zip(nodes, weights, example_inputs, strict=True), self._is_input)
        owners = [(node, weight) for node, weight, x in inputs for _ in unwrapped([x])]
        self._names = [re.sub(r"_(modules|parameters|buffers)_", "_", n.name) for n, _ in owners]
        self._weights = [weight for _, weight in owners]
        self._data, self._weight_layouts = [not weight for weight in self._weights], Layouts()
        self._constants = [
            not any(pair) for pair in zip(self._is_input, self._numbers, strict=True)
        ]
        #: Which of the program's inputs require gradients.
        self.wanted_gradients = [_needs_grad(node) for node, _ in owners]
        #: Which of the results of Dynamo's graph have a history.
        self.differentiable = list(map(_needs_grad, outputs_of(module.graph)))
        writes = torch.is_grad_enabled() and any(map(_may_extend_history, module.graph.nodes))
        #: Whether one device would record gradients, and whether the program is captured so.
        self.records_gradients = self.trains = any(self.differentiable) or writes
        self._is_grad_enabled = torch.is_grad_enabled()
        # Dynamo lets a size be computed from an integer scalar, as Encodec computes its padding.
        plain = enumerate(self.tensors(example_inputs))
        self._scalars = [i for i, x in plain if _is_integer_scalar(x)]
        #: Whether the graph does that, once it is known. Each value then gets a program.
        self._reads_scalars = None if self._scalars else False
        # No other op can tell where in its storage an input starts.
        self._reads_offsets = any("as_strided" in str(node.target) for node in module.graph.nodes)
        #: The kinds of call whose inputs may overlap in any way, as frames of one clip do.
        self._read_only: set[Hashable] = set()
        data = [node for node, weight in owners if not weight]
        self._sizes = SymbolicSizes(nodes, data) if resizable and not self.graph_break else None

    @property
    def weights(self) -> dict[int, str]:
        """The names of the parameters and buffers, by their place among the program's inputs."""
        return dict(compress(enumerate(self._names), self._weights))

    def tensors(self, args: Sequence[Any]) -> list[Tensor]:
        """Pick the program's inputs from ``args``. All other arguments are constants of it."""
        return unwrapped(compress(args, self._is_input))

    def read_as_numbers(self, args: Sequence[Any]) -> list[Tensor]:
        """The tensors among ``args`` whose values are constants of the captured program."""
        scalars = (self.tensors(args)[place] for place in self._scalars if self._reads_scalars)
        return [*compress(args, self._numbers), *scalars]

    def with_tensors(self, args: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
        """``args`` with other tensors as the program's inputs."""
        remaining = iter(tensors)
        return [
            wrapper_like(arg)(remaining) if is_input else arg
            for arg, is_input in zip(args, self._is_input, strict=True)
        ]

    def resized(self, args: Sequence[Any], shapes: Sequence[Shape]) -> list[Any]:
        """``args`` for a call whose inputs have other shapes. The tensors hold no values."""
        assert self._sizes
        pairs = zip(self.tensors(args), shapes, strict=True)
        resized = self.with_tensors(args, [x if x.shape == s else _blank(x, s) for x, s in pairs])
        if (fitted := self._sizes.fitted(resized)) is None:
            raise CaptureError(
                'strategy="overlap" runs the function on parts of its input, but the function '
                "takes another path at their size. Turn off any tiling of the model's own, or use "
                'strategy="exact".'
            )
        return fitted

    def signature(self, args: Sequence[Any]) -> tuple[Hashable, ...]:
        """A key that is equal for two calls if they may share a program."""
        if self._reads_scalars is None:
            with suppress(CaptureError):  # The capture for the plan will raise it again.
                self.capture(args, lambda _: False)
        if (key := self._kind(args)) in self._read_only:
            return key
        return *key, *map(group_key, overlapping(self.tensors(args)))

    def _kind(self, args: Sequence[Any]) -> tuple[Hashable, ...]:
        inputs = self.tensors(args)
        return (
            self._weight_layouts.number_of(list(compress(inputs, self._weights))),
            *map(layout_of, compress(inputs, self._data)),
            *(map(Tensor.storage_offset, inputs) if self._reads_offsets else ()),
            *(x.item() for x in self.read_as_numbers(args)),
            *first_views(inputs).items(),
            *((x.place, x.shards.memory, x.shards.spec) for x in sharded_among(inputs).values()),
            *compress(args, self._constants),
        )

    def capture(
        self,
        args: Sequence[Any],
        has_rule: Callable[[OpOverload], bool],
        sharing: Sharing = Sharing.NONE,
        keeps_state: bool = False,
    ) -> tuple[Program, Results]:
        """Return the program for ``args``, and how to get from its outputs to Dynamo's results.

        A composite op is decomposed unless it ``has_rule``. If the call records gradients, the
        program also keeps the ops that stop a gradient or define one. With ``keeps_state``, the
        outputs that the caller does not get may stay sharded.
        """
        for x in filter(is_wrapper, args):
            if self.trains and x.requires_grad:
                raise CaptureError(
                    f"Cannot record the gradients of {type(x).__name__}, a tensor subclass. Call "
                    "under torch.no_grad(), or freeze it with requires_grad_(False)."
                )
        try:
            program, results = self._record(args, has_rule, sharing, keeps_state, [])
        except NeedsValue:
            if self._reads_scalars or not self._scalars:
                raise
            self._reads_scalars = True
            return self.capture(args, has_rule, sharing, keeps_state)
        self._reads_scalars = bool(self._reads_scalars)
        # Memory that inputs share matters only if it is written, which the first run has shown.
        if not program.mutated:
            self._read_only.add(self._kind(args))
        groups = overlapping(self.tensors(args))
        if written := [group for group in groups if group.keys() & program.mutated]:
            return self._record(args, has_rule, sharing, keeps_state, written)
        return program, results

    def _record(
        self,
        args: Sequence[Any],
        has_rule: Callable[[OpOverload], bool],
        sharing: Sharing,
        keeps_state: bool,
        groups: Sequence[Group],
    ) -> tuple[Program, Results]:
        recorder = (TrainingRecorder if self.trains else Recorder)(has_rule)
        real, fake_mode = self.tensors(args), FakeTensorMode(allow_non_fake_inputs=True)
        values = [a.item() if n else a for a, n in zip(args, self._numbers, strict=True)]
        sharded, firsts = sharded_among(real), first_views(real)
        with restoring_modes(), torch.inference_mode(), fake_mode:
            torch.set_grad_enabled(self.trains)
            fakes = [
                x.shards.memory.allocate(x.device)
                if isinstance(x, ShardedTensor)
                else fake_like(x, self._reads_offsets)
                for x in real
            ]
            for place in self._scalars if self._reads_scalars else ():
                fakes[place] = constant_fake(fake_mode, real[place])
            for name, x in zip(self._names, fakes, strict=True):
                recorder.add_input(name, x)
            # Of sharded inputs in one storage, the first stands for the base of all.
            owners = {i for i in range(len(fakes)) if firsts.get(i, i) == i}
            given = fakes.copy()
            with recorder:
                for place, x in sharded.items():
                    fakes[place] = x.within(given[firsts[place]])
                for group in groups:
                    owners -= group.keys() - share_memory(group, fakes, self.wanted_gradients)
            inputs = list(map(recorder.alias, fakes))
            before = [alias.root.node for alias in inputs]
            values = self.with_tensors(values, fakes)
            grad_mode = torch.set_grad_enabled(self.trains and self._is_grad_enabled)
            with recorder, grad_mode, watching_functions():
                returned = list(Tracer(self.module, recorder).run(*values))

            mutated = tuple(i for i in sorted(owners) if inputs[i].root.node is not before[i])
            parts = [
                (recorder.alias(x), place)
                for place, value in enumerate(returned)
                if isinstance(value, Tensor)
                for x in unwrapped([value])
            ]
            plain = [(alias, self.differentiable[place]) for alias, place in parts]
            if isinstance(recorder, TrainingRecorder):
                plain = [(x, grad and not recorder.is_detached(x)) for x, grad in plain]
            bases, tensors = find_bases(plain, inputs, sharing, bool(self.graph_break))
            written = (recorder.alias(given[i]) if i in sharded else inputs[i] for i in mutated)
            outputs = [*written, *bases]
            recorder.graph.output(tuple(map(recorder.read, outputs)))
        wrappers = tuple(map(wrapper_like, returned))
        results = Results(mutated, tuple(bases.values()), tuple(tensors), wrappers, self.trains)
        if isinstance(recorder, TrainingRecorder):
            ends = {*inputs, *bases}
            lineages = (alias.lineage() for alias, is_differentiable in plain if is_differentiable)
            views = (x for each in lineages for x in takewhile(lambda x: x not in ends, each))
            results = recorder.finish(
                replace(results, wanted=tuple(self.wanted_gradients)),
                views if sharing is not Sharing.NONE else (),
            )
        recorder.graph.eliminate_dead_code()
        sharded_outputs = {index for index, place in enumerate(mutated) if place in sharded}
        if keeps_state:
            first = len(inputs) - len(mutated)
            wanted = {
                result.base - first
                for result, (_, place) in zip(tensors, parts, strict=True)
                if result.base >= len(inputs)
                and (self.returned[place] or is_wrapper(returned[place]))
            }
            new = enumerate(bases, len(mutated))
            sharded_outputs |= {i for i, alias in new if _can_stay_sharded(alias.memory)} - wanted
        program = Program(
            recorder.graph,
            recorder.constants,
            activations=tuple(i in sharded or not each for i, each in enumerate(self._weights)),
            mutated=mutated,
            dim_orders=tuple(alias.memory.dim_order for alias in outputs),
            sharded_inputs={place: x.shards.spec for place, x in sharded.items()},
            sharded_outputs=frozenset(sharded_outputs),
        )
        return program, results


def _can_stay_sharded(memory: Strided) -> bool:
    return bool(memory.numel) and not (memory.is_conj or memory.is_neg or memory.may_repeat)


def _is_integer_scalar(x: Tensor) -> bool:
    is_integer = not (x.is_floating_point() or x.is_complex())
    return is_integer and x.ndim == 0 and not x.is_meta and not isinstance(x, ShardedTensor)


def _needs_grad(node: Any) -> bool:
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(example))


def _may_extend_history(node: fx.Node) -> bool:
    """Whether autograd may record a call. One with no result, as ``x[i] = y``, writes in place."""
    if node.op in ("placeholder", "output"):
        return False
    has_result = node.meta.get("example_value") is not None
    return _needs_grad(node) if has_result else any(map(_needs_grad, node.all_input_nodes))


def _blank(like: Tensor, shape: Shape) -> Tensor:
    with FakeTensorMode():
        return torch.empty(shape, dtype=like.dtype, device=like.device)


def restoring_modes() -> ExitStack:
    """Restore grad mode and the autocast cache afterwards, as a graph may leave them changed."""
    stack = ExitStack()
    stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
    stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)
    return stack
