"""Has Inductor write the code of a kernel, with symbols for all of its sizes and strides."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxvae.ir.ops import aten
from fxvae.support._torch.symbolic import GeneratedCode, SymbolicCompiler
from fxvae.support.trees import map_leaves
from fxvae.targets.schedule.fusion import REDUCTIONS
from fxvae.targets.schedule.kernel import Kernel, Operand, Value
from fxvae.targets.schedule.silu import silu

#: They go between Inductor's settings for every graph and the user's own.
SETTINGS: Mapping[str, Any] = {
    # One kernel serves any number of threads. With many in mind, it divides all outer loops.
    "cpp.dynamic_threads": True,
    "cpp.threads": 64,
    # Each test of an instruction set compiles for seconds. A compiler that lacks one fails anyway.
    "cpp.vec_isa_ok": True,
    # Ranks compile side by side. A pool of workers would take longer to start than a kernel takes.
    "compile_threads": 1,
    # Compute a value again in each loop that reads it. Storing it would take a hidden buffer.
    "realize_reads_threshold": 2**10,
    "realize_opcount_threshold": 2**10,
    "realize_acc_reads_threshold": 2**10,
    # A GPU's blocks are chosen by rule, and not by timing, unless the user asks for autotuning.
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    # The guards are checked once for each launch, and not on each call.
    "size_asserts": False,
    "alignment_asserts": False,
}


def generate(kernel: Kernel, hints: Sequence[int]) -> GeneratedCode:
    """Write the code that suits the sizes and strides ``hints``, under Inductor's current settings.

    No size is assumed to differ from 1, or to equal another. All else that Inductor assumes, such
    as that 32 bits can index the tensors, comes back as the code's guards.
    """
    compiler, remaining = SymbolicCompiler(), iter(hints)
    sizes = [
        loop.hint if loop.is_fixed else compiler.symbol(next(remaining), least=1)
        for loop in kernel.loops
    ]

    def example(operand: Operand) -> Tensor:
        spans, unit = operand.spans, kernel.stride_unit if any(operand.spans[-1:]) else 1
        shape = [size if is_spanned else 1 for size, is_spanned in zip(sizes, spans, strict=False)]
        strides = [unit * compiler.symbol(next(remaining), least=0) if s else 1 for s in spans[:-1]]
        return compiler.tensor(shape, [*strides, 1][: len(shape)], operand.dtype, kernel.device)

    operands = [example(each) for each in (*kernel.inputs, *kernel.outputs)]
    return compiler.generate(partial(evaluate, kernel, sizes), operands)


def evaluate(kernel: Kernel, sizes: Sequence[int], *tensors: Tensor) -> None:
    """Do op by op what a kernel does to its inputs and outputs. Inductor gets the trace of this."""
    values = list(tensors[: len(kernel.inputs)])

    def looked_up(x: Any) -> Any:
        return values[x.number] if isinstance(x, Value) else x

    for target, *arguments in kernel.ops:
        args, kwargs = map_leaves(looked_up, arguments)
        if target in REDUCTIONS:  # An operand that is broadcast counts once for each element.
            args = (args[0].expand(sizes),)
        is_cpu_silu = target is aten.silu.default and kernel.device.type == "cpu"
        if is_cpu_silu and args[0].dtype == torch.float32:
            values.append(silu(*args))
        else:
            values.append(target(*args, **kwargs))
    for output, result in zip(tensors[len(kernel.inputs) :], kernel.results, strict=True):
        output.copy_(values[result.number])


def typical_numbers(kernel: Kernel) -> Iterator[int]:
    """The sizes and strides that a kernel is first written for, whatever its first launch has."""
    yield from (loop.hint for loop in kernel.loops if not loop.is_fixed)
    for _, spans in (*kernel.inputs, *kernel.outputs):
        sizes = [loop.hint if s else 1 for loop, s in zip(kernel.loops, spans, strict=False)]
        unit = kernel.stride_unit if any(spans[-1:]) else 1
        yield from (math.prod(sizes[i + 1 :]) // unit for i, s in enumerate(spans[:-1]) if s)
