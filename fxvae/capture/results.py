"""Turns a program's outputs into the function's results, which share memory as on one device.

Each output of a program has memory of its own. So where several results are views of one tensor,
the program returns only that tensor, and it does not return views of an input at all. The views are
taken again afterwards, outside the graph.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from fxvae.capture.functionalize import Alias
from fxvae.capture.inputs import write_back, write_with_history
from fxvae.capture.sharded import ShardedTensor
from fxvae.capture.strides import Strided
from fxvae.capture.subclasses import Wrapper


class Sharing(Enum):
    """Which of the memory sharing that eager's results have is reproduced for the caller."""

    ALL = auto()
    #: The graph runs on other tensors than the caller's, so views of inputs are computed.
    AMONG_RESULTS = auto()
    #: Each result is an output of the program.
    NONE = auto()


@dataclass(frozen=True)
class Result:
    """One tensor that the function returns."""

    #: The index of its base, in the program's inputs followed by the outputs that are new.
    base: int
    #: Where it lies, counted from the start of its base. None if it is the base itself.
    view: Strided | None
    is_differentiable: bool


@dataclass(frozen=True)
class Results:
    """How to finish a call once its program has run."""

    #: The inputs whose new values are the first outputs.
    mutated: tuple[int, ...] = ()
    #: For each further output, the strides that it must have, if more than their order matters.
    layouts: tuple[Strided | None, ...] = ()
    tensors: tuple[Result, ...] = ()
    #: Make each value that Dynamo's graph returns out of ``tensors``.
    wrappers: tuple[Wrapper, ...] = ()
    #: Whether the call records gradients.
    trains: bool = False
    #: If it does: for each input of the program, whether it needs a gradient.
    wanted: tuple[bool, ...] = ()
    #: For each output of the program, the inputs that its gradient reaches.
    reaches: tuple[frozenset[int], ...] = ()
    #: Why the call can have no backward, if capture has found a reason.
    obstacle: str | None = None

    @property
    def differentiable_outputs(self) -> list[bool]:
        """Whether each output has a history."""
        bases = {each.base - len(self.wanted) for each in self.tensors if each.is_differentiable}
        written = [self.wanted[index] for index in self.mutated]
        return written + [place in bases for place in range(len(self.layouts))]

    def finish(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Any]:
        """Write the new values of mutated inputs, and return what Dynamo's graph would."""
        with torch.set_grad_enabled(self.trains):  # The token of a rank's collectives is left out.
            outputs = _unshared(inputs, outputs[: len(self.mutated) + len(self.layouts)])
        for index, value in zip(self.mutated, outputs, strict=False):
            if isinstance(written := inputs[index], ShardedTensor):
                assert isinstance(value, ShardedTensor)
                written.shards.assign(value.shards)
                continue
            # A leaf that requires grad can only have been written under no_grad.
            is_leaf = inputs[index].is_leaf and inputs[index].requires_grad
            with torch.set_grad_enabled(self.trains and not is_leaf):
                has_history = torch.is_grad_enabled() and value.requires_grad
                (write_with_history if has_history else write_back)(inputs[index], value)
        return self.build(inputs, outputs[len(self.mutated) :])

    def build(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Any]:
        """Make the results of Dynamo's graph from the outputs that follow the mutated inputs."""
        with torch.set_grad_enabled(self.trains):
            laid_out = (_laid_out(*pair) for pair in zip(outputs, self.layouts, strict=True))
            bases = [*inputs, *laid_out]
            tensors = iter([_taken(each, bases[each.base]) for each in self.tensors])
        return [wrap(tensors) for wrap in self.wrappers]


def find_bases(
    returned: Sequence[tuple[Alias, bool]],
    inputs: Sequence[Alias],
    sharing: Sharing,
    exact_strides: bool,
) -> tuple[dict[Alias, Strided | None], list[Result]]:
    """Return the tensors that the program must output, with their strides, and each result.

    ``returned`` says of each result whether it is differentiable. One that shares with nothing
    comes back dense, which saves a copy, unless ``exact_strides`` is set. Code after a graph break
    needs those, as they decide whether its next ``reshape`` is a copy.
    """
    if sharing is Sharing.NONE:
        separate = [replace(alias) for alias, _ in returned]
        numbered = enumerate(returned, len(inputs))
        return dict.fromkeys(separate), [Result(place, None, grad) for place, (_, grad) in numbered]

    given = {alias: i for i, alias in enumerate(inputs) if sharing is Sharing.ALL}
    by_storage: dict[Alias, list[Alias]] = {}
    for alias, _ in returned:
        by_storage.setdefault(alias.root, []).append(alias)
    outputs: dict[Alias, Strided | None] = {}
    places = dict(given)
    results = []
    for alias, is_differentiable in returned:
        base = _input_under(alias, given) or _common_base(by_storage[alias.root])
        if base not in places:
            places[base] = len(inputs) + len(outputs)
            outputs[base] = None
        if base in outputs and (exact_strides or base is not alias):
            outputs[base] = base.memory
        view = None if base is alias else alias.memory.counted_from(base.memory.start)
        results.append(Result(places[base], view, is_differentiable))
    return outputs, results


def _input_under(alias: Alias, inputs: Mapping[Alias, int]) -> Alias | None:
    """The input that ``alias`` was taken of, or else one that lies in the same storage."""
    root = alias.root
    nearest = next((each for each in alias.lineage() if each in inputs), None)
    return nearest or next((each for each in inputs if each.base and each.root is root), None)


def _common_base(views: Sequence[Alias]) -> Alias:
    """The smallest tensor that all ``views`` were taken of, and that holds each element once."""
    common = set.intersection(*(set(view.lineage()) for view in views))
    candidates = [each for each in views[0].lineage() if each in common]
    return next((each for each in candidates if not each.memory.may_repeat), candidates[-1])


def _unshared(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """Copy each output that aliases an input or an earlier output, as a reshaped shard may."""
    taken = set(map(Tensor.untyped_storage, inputs))
    found = []
    for x in outputs:
        found.append(x.clone() if x.untyped_storage() in taken else x)
        taken.add(x.untyped_storage())
    return found


def _laid_out(x: Tensor, memory: Strided | None) -> Tensor:
    """Give ``x`` the strides and alignment of ``memory``, by a copy if it lacks them."""
    if memory is None:
        return x
    own = Strided.of(x)
    shifted = memory.near_start()
    is_aligned = own.near_start().start == shifted.start
    has_signs = (own.is_conj, own.is_neg) == (memory.is_conj, memory.is_neg)
    if own.is_laid_out_as(memory) and is_aligned and has_signs:
        return x
    copy = shifted.view_of(x.new_empty(shifted.stop // x.element_size())).detach()
    write_back(copy, x)
    return copy


def _taken(result: Result, base: Tensor) -> Tensor:
    if base.requires_grad and not result.is_differentiable:
        base = base.detach()
    return result.view.view_of(base) if result.view else base
