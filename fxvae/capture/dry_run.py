"""Runs a function on tensors that have no values, and lists the ops that it calls.

Two runs with equal lists compute the same function of their weights. A dry run is many times faster
than a trace: it builds no graph, and has torch infer the results of each distinct call only once.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import xxhash
from torch import Tensor

from fxvae.capture.direct import without_values
from fxvae.capture.flex import as_plain_attention, is_flex_attention
from fxvae.capture.sharded import ShardedTensor
from fxvae.capture.strides import Strided
from fxvae.capture.subclasses import unwrapped
from fxvae.errors import CaptureError
from fxvae.ir.digest import digest
from fxvae.ir.fingerprint import fingerprints
from fxvae.ir.ops import aten
from fxvae.ir.types import TensorType
from fxvae.support._torch.dispatch import (
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    run_on_fakes,
    tree_map,
)
from fxvae.support._torch.subclass import NO_TORCH_FUNCTION, restride_in_place, without_storage
from fxvae.support.trees import map_leaves, tensors_in

#: The results of at most this many distinct calls are remembered.
_MOST_CALLS = 2**14


class ListedOp(NamedTuple):
    """One call of an op. Every size and index in it is an ``int``, inside nested tuples."""

    name: str
    #: Its arguments and results, with the type of each tensor.
    signature: tuple[Any, ...]
    #: Which tensors it reads: a weight by its name, and any other by how many were made since.
    operands: tuple[int | str, ...]


@dataclass(frozen=True)
class DryRun:
    ops: Sequence[ListedOp]
    #: Equal for two runs that call the same ops on tensors that lie alike in memory.
    key: str
    #: The real tensors that it read, in the order of their first use.
    weights: Sequence[Tensor]
    #: What the function returned, with a :class:`Blank` for each tensor that it computed.
    result: Any


def dry_run(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> DryRun:
    """Call ``fn`` with blanks for its tensors. It may store blanks, so give it a sandbox."""
    mode = DryMode()
    args, kwargs = tree_map(mode.argument, (args, kwargs))
    with without_values(), mode:
        result = fn(*args, **kwargs)
    mode.note_result(tensors_in(result))
    return DryRun(mode.ops, mode.hash.hexdigest(), mode.weights, result)


def weight_number(place: int) -> str:
    """Return the number of the blank that stands for one of a run's weights."""
    return f"weight {place}"


def blank_argument(type_: TensorType) -> Tensor:
    """Return a dense argument for a dry run, which takes no memory."""
    layout = _Layout(Strided.of(type_.on("meta").empty()), type_.device)
    return Blank.of(layout, None, 0, 0)


@dataclass(frozen=True, eq=False)
class _Layout:
    """All of a tensor but its values. Equal layouts are one object, which hashes quickly."""

    memory: Strided
    device: torch.device

    @staticmethod
    def of(x: Tensor) -> _Layout:
        key = Strided.of(x), x.device
        return _layouts.get(key) or _layouts.setdefault(key, _Layout(*key))

    @cached_property
    def geometry(self) -> tuple[Sequence[int], Sequence[int], int]:
        """The shape, the strides and the offset, as ``as_strided`` takes them."""
        memory = self.memory
        return memory.shape, memory.strides, memory.start // memory.dtype.itemsize


_layouts: WeakValueDictionary[Hashable, _Layout] = WeakValueDictionary()


class Blank(Tensor):
    """A tensor with a type, strides and a device, but with no values."""

    __torch_function__ = NO_TORCH_FUNCTION
    #: Equal for the blanks of one run that would share memory.
    storage_id: int | str
    _layout: _Layout
    #: Tells it from the blanks of other runs.
    _run: object
    #: Its place among the tensors of its run, or its name if it stands for a weight.
    _number: int | str

    @staticmethod
    def of(layout: _Layout, run: object, number: int | str, storage_id: int | str) -> Blank:
        dtype = layout.memory.dtype
        x = without_storage(Blank, *layout.geometry, dtype=dtype, device=layout.device)
        x._layout, x._run, x._number, x.storage_id = layout, run, number, storage_id
        return x

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"

    def data_ptr(self) -> int:
        """Raise, as a kernel that was given the address would crash the process."""
        raise CaptureError("it passes a tensor's memory to code that is no op of torch")

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise CaptureError(
            f"{op} got a tensor with no values, which the model stored while fxvae traced it."
        )


class _Result(NamedTuple):
    """A tensor that an op returns."""

    layout: _Layout
    #: The place of the operand whose memory it shares, if there is one.
    base: int | None
    #: Whether it is that operand itself, as after a write in place.
    is_base: bool


class _Call(NamedTuple):
    """What an op does with arguments of one kind."""

    name: str
    signature: tuple[Any, ...]
    #: Of the signature, and of the strides and devices, which that leaves out.
    digest: str
    #: What it returns, with a :class:`_Result` for each tensor.
    returns: Any


_calls: dict[Hashable, _Call] = {}
_lock = threading.Lock()


class DryMode(TorchDispatchMode):
    """Answers each op with blanks, and notes it in ``ops``."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[ListedOp] = []
        self.hash = xxhash.xxh3_128()
        self.weights: list[Tensor] = []
        self._stand_ins: dict[int, Blank] = {}
        self._count, self._run = 0, object()

    def argument(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        self.hash.update(repr(layout := _Layout.of(x)).encode())
        return self._new(layout)

    def note_result(self, tensors: Sequence[Tensor]) -> None:
        operands: list[Blank] = []
        self._kinds(unwrapped(tensors), operands)
        self._note(_Call("return", (), "", None), operands)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_flex_attention(op):
            with self:
                return as_plain_attention(*args, **kwargs)
        if not isinstance(op, OpOverload):
            raise CaptureError(f"it calls {op}, which has a subgraph")
        if any(_is_wrapper_class(type_) for type_ in types if type_ is not Blank):
            with self:  # A subclass gets primitives, and its own ops come back here.
                return op.decompose(*args, **kwargs)
        return self._answer(op, args, kwargs)

    def _answer(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:  # Its argument is a constant, as of torch.tensor().
            layout, values = _Layout.of(args[0]), fingerprints(args)[0]
            self._note(_Call("constant", (_described(layout), values), f"{layout}{values}", ()), [])
            return self._new(layout)
        operands: list[Blank] = []
        kinds = self._kinds((*args, *kwargs.items()), operands)
        key = op, torch.get_default_dtype(), kinds
        call = _calls.get(key) or _remembered(key, self._inferred(op, args, kwargs, kinds))
        self._note(call, operands)
        return self._returned(call.returns, operands)

    def _kinds(self, values: Iterable[Any], operands: list[Blank]) -> tuple[Hashable, ...]:
        """Return what an op can tell of its arguments, and add their tensors to ``operands``."""
        kinds: list[Hashable] = []
        for value in values:
            if type(value) is int:
                kinds.append(value)
            elif isinstance(value, Tensor):
                operands.append(blank := self._blank(value))
                kinds.append(blank._layout)
            elif isinstance(value, list | tuple):
                kinds.append(self._kinds(value, operands))
            else:
                kinds.append(repr(value))  # It tells 1.0 from True, and 0.0 from -0.0.
        return tuple(kinds)

    def _blank(self, x: Tensor) -> Blank:
        if type(x) is Blank and x._run is self._run:
            return x
        if id(x) not in self._stand_ins:
            if isinstance(x, Blank | ShardedTensor):
                raise CaptureError("it reads a tensor that an earlier call has computed")
            name = weight_number(len(self.weights))
            self._stand_ins[id(x)] = Blank.of(_Layout.of(x), self._run, name, name)
            self.weights.append(x)
        return self._stand_ins[id(x)]

    def _note(self, call: _Call, operands: Sequence[Blank]) -> None:
        count = self._count
        places = tuple([count - n if isinstance(n := x._number, int) else n for x in operands])
        self.ops.append(ListedOp(call.name, call.signature, places))
        self.hash.update(f"{call.digest}{places}".encode())

    def _returned(self, value: Any, operands: Sequence[Blank]) -> Any:
        if not isinstance(value, _Result):
            is_several = isinstance(value, list | tuple)
            return type(value)(self._returned(x, operands) for x in value) if is_several else value
        if value.base is None:
            return self._new(value.layout)
        base = operands[value.base]
        if not value.is_base:
            return self._new(value.layout, base)
        if base._layout is not value.layout:  # As by unsqueeze_.
            if isinstance(base._number, str):
                raise CaptureError("it changes the shape of a weight in place")
            restride_in_place(base, *value.layout.geometry)
            base._layout = value.layout
        return base

    def _new(self, layout: _Layout, base: Blank | None = None) -> Blank:
        self._count += 1
        storage_id = self._count if base is None else base.storage_id
        return Blank.of(layout, self._run, self._count, storage_id)

    def _inferred(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], kinds: Hashable
    ) -> _Call:
        """Run an op on fake tensors, to learn what it returns."""
        fakes: list[Tensor] = []

        def faked(x: Tensor) -> Tensor:
            layout = self._blank(x)._layout
            fakes.append(layout.memory.allocate(layout.device))
            return fakes[-1]

        def result(x: Tensor) -> _Result:
            storage = x.untyped_storage()
            base = next((i for i, y in enumerate(fakes) if y.untyped_storage() is storage), None)
            return _Result(_Layout.of(x), base, base is not None and x is fakes[base])

        with FakeTensorMode(allow_non_fake_inputs=True):
            out = run_on_fakes(op, *map_leaves(faked, (args, kwargs), Tensor))
            returns = map_leaves(result, out, Tensor)
        signature = _described(kinds), _described(returns)
        return _Call(str(op), signature, digest([op, kinds, returns]), returns)


def _is_wrapper_class(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") and kind is not ShardedTensor


def _remembered(key: Hashable, call: _Call) -> _Call:
    with _lock:
        if len(_calls) >= _MOST_CALLS:
            del _calls[next(iter(_calls))]
        return _calls.setdefault(key, call)


def _described(value: Any) -> Any:
    """Return nested tuples with only the type of each tensor, as strides follow from the ops."""
    if isinstance(value, _Layout):
        return str(value.memory.dtype), value.memory.shape
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else value
