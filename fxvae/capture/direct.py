"""Captures a function by running it once under the recorder, without Dynamo.

Logging, context variables and progress bars simply run, so there are no graph breaks. But there are
no guards either: a dry run tells whether the function still does the same.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fxvae.capture.flex import as_plain_attention, is_flex_attention
from fxvae.capture.inputs import fake_like
from fxvae.capture.recorder import Recorder
from fxvae.capture.results import Results, Sharing, find_bases
from fxvae.capture.subclasses import is_wrapper
from fxvae.capture.trace import restoring_modes
from fxvae.errors import CaptureError
from fxvae.ir.metadata import Source
from fxvae.ir.ops import aten
from fxvae.ir.program import Program
from fxvae.support._torch.dispatch import (
    DATA_DEPENDENT_ERRORS,
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    tree_map,
    untracked_views,
)
from fxvae.support._torch.dynamo import as_if_compiling
from fxvae.support._torch.flex import uncompiled_flex_attention
from fxvae.support._torch.frames import user_place
from fxvae.support.trees import map_leaves, tensors_in

_is_without_values: ContextVar[bool] = ContextVar(
    "running on tensors with no values", default=False
)
_PLUMBING = (f"{torch.__path__[0]}/", f"{PurePath(__file__).parents[1]}/")


@dataclass(frozen=True)
class Recording:
    program: Program
    results: Results
    inputs: list[Tensor]
    #: What the function returned. The fake tensors in it are the ``outputs``.
    result: Any
    outputs: list[Tensor]


@contextmanager
def without_values() -> Iterator[None]:
    """Run the model's code on tensors that have no values. Composite ops then arrive whole."""
    token, records_gradients = _is_without_values.set(True), torch.is_grad_enabled()
    try:
        with (
            as_if_compiling(),
            uncompiled_flex_attention(),
            restoring_modes(),
            torch.inference_mode(),
            untracked_views(),
        ):
            torch.set_grad_enabled(records_gradients)  # No op heeds it here, but the model may ask.
            yield
    except DATA_DEPENDENT_ERRORS as error:
        place = user_place(traceback.extract_tb(error.__traceback__))
        raise CaptureError(
            f"the code at {place} needs the values of a tensor, to branch on or as a number"
        ) from None
    finally:
        _is_without_values.reset(token)


def is_without_values() -> bool:
    return _is_without_values.get()


def record(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    has_rule: Callable[[OpOverload], bool],
    models: Sequence[nn.Module],
    weights: Sequence[Tensor] = (),
) -> Recording:
    """Capture one call, which computes nothing. The ``models`` name its weights and layers.

    The program's inputs are the tensors among the arguments, the ``weights``, and then any others
    that it reads. The function may store fake tensors, so give it a sandbox.
    """
    recorder = _DirectRecorder(has_rule, models)
    with without_values(), FakeTensorMode(allow_non_fake_inputs=True):
        args, kwargs = tree_map(recorder.stand_in, (args, kwargs))
        arguments = len(recorder.inputs)
        for weight in weights:
            recorder.stand_in(weight)
        with recorder, _RefusingArrays():
            result = fn(*args, **kwargs)
        outputs: list[Tensor] = [x for x in tensors_in(result) if isinstance(x, FakeTensor)]
        inputs = [recorder.alias(fake) for _, fake in recorder.inputs.values()]
        mutated = tuple(i for i, each in enumerate(inputs) if each.node.op != "placeholder")
        returned = [(recorder.alias(x), False) for x in outputs]
        bases, tensors = find_bases(returned, inputs, Sharing.NONE, exact_strides=False)
        aliases = [*(inputs[place] for place in mutated), *bases]
        recorder.graph.output(tuple(map(recorder.read, aliases)))
    recorder.graph.eliminate_dead_code()
    program = Program(
        recorder.graph,
        # A constant may share its memory with an array that the user goes on to change.
        {k: x.clone() if isinstance(x, Tensor) else x for k, x in recorder.constants.items()},
        activations=tuple(place < arguments for place in range(len(inputs))),
        mutated=mutated,
        dim_orders=tuple(alias.memory.dim_order for alias in aliases),
    )
    results = Results(mutated, tuple(bases.values()), tuple(tensors), (next,) * len(outputs), False)
    return Recording(program, results, [x for x, _ in recorder.inputs.values()], result, outputs)


class _RefusingArrays(TorchFunctionMode):
    """Stops ``x.numpy()`` of a weight, which would give memory that was never written."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in (Tensor.numpy, Tensor.__array__):
            place = user_place(traceback.extract_stack())
            raise CaptureError(f"the code at {place} needs the values of a tensor, as an array")
        return function(*args, **kwargs or {})


class _DirectRecorder(Recorder):
    """Makes an input of each real tensor that it meets, and reads ops' sources off the stack."""

    def __init__(self, has_rule: Callable[[OpOverload], bool], models: Sequence[nn.Module]) -> None:
        super().__init__(has_rule)
        #: Each real tensor and its fake, by the real one's id.
        self.inputs: dict[int, tuple[Tensor, Tensor]] = {}
        self._paths, self._names = module_paths(models), weight_names(models)
        self._last_input: fx.Node | None = None
        self._is_nested = False

    def stand_in(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or isinstance(x, FakeTensor) or is_wrapper(x):
            return x
        if id(x) not in self.inputs:
            self.inputs[id(x)] = x, (fake := fake_like(x, keep_offset=False))
            last, graph = self._last_input, self.graph
            with graph.inserting_after(last) if last else graph.inserting_before():
                self.add_input(self._names.get(id(x), f"input_{len(self.inputs)}"), fake)
            self._last_input = self.alias(fake).node
        return self.inputs[id(x)][1]

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if op is torch.ops.prim.device.default:
            return op(*args)
        if is_flex_attention(op):
            with self:
                return as_plain_attention(*args, **kwargs or {})
        if op is not aten.lift_fresh.default:  # Its argument is a constant.
            args, kwargs = map_leaves(self.stand_in, (args, kwargs))
        was_nested, self._is_nested = self._is_nested, True
        try:
            if not was_nested:
                self.source = source_on_stack(self._paths, record.__code__)
            return super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            self._is_nested = was_nested


def source_on_stack(paths: Mapping[int, str], outermost: CodeType) -> Source:
    """Return the innermost line of the model's code, and the innermost module.

    ``paths`` names the modules by their ids. The search ends at a frame of ``outermost``.
    """
    frame, line, path = inspect.currentframe(), None, None
    while frame and frame.f_code is not outermost and None in (line, path):
        code = frame.f_code
        if line is None and not code.co_filename.startswith(_PLUMBING):
            line = f'File "{code.co_filename}", line {frame.f_lineno}, in {code.co_name}'
        if path is None and code.co_name == "forward" and code.co_argcount:
            path = paths.get(id(frame.f_locals.get(code.co_varnames[0])))
        frame = frame.f_back
    return Source({path: (f"L['self'].{path}", nn.Module)} if path else None, line)


def module_paths(models: Sequence[nn.Module]) -> dict[int, str]:
    return {id(module): path for model in models for path, module in model.named_modules()}


def weight_names(models: Sequence[nn.Module]) -> dict[int, str]:
    """Return a name for the input that stands for each parameter and buffer, by its id."""
    return {
        id(x): name.replace(".", "_")
        for model in models
        for name, x in (*model.named_parameters(), *model.named_buffers())
    }
