"""Inductor's code generator on symbolic sizes and strides, without Dynamo or AOTAutograd."""

from __future__ import annotations

import ast
import importlib
import platform
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.export import cpu_features

with explaining_missing_names():
    from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]
    from torch._dynamo.source import LocalSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental import _config as shapes_config
    from torch.fx.experimental import symbolic_shapes
    from torch.fx.experimental.proxy_tensor import make_fx

#: ``restrided(x, shape, strides, offset)`` is a quick ``as_strided``, which counts from ``x``.
restrided: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = _reinterpret_tensor

_CPP_KERNEL = re.compile(r"async_compile\.cpp_pybinding(\(\[.*?\], r?'''.*?'''\))", re.DOTALL)


class GeneratedCode(NamedTuple):
    #: A Python module. Its ``call`` takes one list: the symbols' values, and then the tensors.
    source: str
    #: A Python expression that says for which values of the symbols the code is right.
    guards: str


class SymbolicCompiler:
    """Generates the code of one function, from tensors whose sizes and strides are symbols."""

    def __init__(self) -> None:
        self._env = symbolic_shapes.ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._env)
        self._symbols: list[Any] = []

    def symbol(self, hint: int, least: int) -> Any:
        """A size, which is at least 1, or a stride, which is at least 0."""
        source = LocalSource(f"number_{len(self._symbols)}")
        expression = self._env.create_symbol(
            hint, source, symbolic_shapes.DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
        )
        symbol = self._env.create_symintnode(expression, hint=hint, source=source)
        torch._check(symbol >= least)
        self._symbols.append(symbol)
        # Torch would take the first for a broadcast, and divide by the second. This guards on them.
        return int(symbol) if hint == least else symbol

    def tensor(
        self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        with self._mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def generate(self, function: Callable[..., None], tensors: Sequence[Tensor]) -> GeneratedCode:
        """``function`` writes its results into some of its arguments."""
        from torch._inductor.debug import DebugContext
        from torch._inductor.decomposition import select_decomp_table
        from torch._inductor.graph import GraphLowering
        from torch._inductor.virtualized import V

        def traced(*args: Any) -> tuple[()]:
            function(*args[len(self._symbols) :])
            return ()

        # Tracing compares the strides of operands to lay out each result, and would guard on that.
        # Inductor lays them out by itself, so only it needs the true strides.
        with self._mode:
            dense = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors]
            module = make_fx(traced, select_decomp_table(), "symbolic")(*self._symbols, *dense)
        module.graph.eliminate_dead_code()
        inputs = [*self._symbols, *tensors]
        with V.set_fake_mode(self._mode), DebugContext():
            graph = GraphLowering(module, inputs, shape_env=self._env, is_inference=True)
            with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
                graph.run(*inputs)
                wrapper, _ = graph.codegen()
        guards = self._env.produce_guards_expression(self._symbols)
        return GeneratedCode(_CPP_KERNEL.sub(_with_own_arguments, wrapper.value), guards or "True")


def _with_own_arguments(kernel: re.Match[str]) -> str:
    """Give each thread its own copy of a C++ kernel's sizes and pointers.

    Any store might change shared ones, so the innermost loop would load and divide them anew.
    """
    parameters = re.search(r"kernel\((.*?)\)", kernel[0], re.DOTALL)
    names = ", ".join(re.findall(r"(\w+)(?:,|$)", parameters[1])) if parameters else ""
    return re.sub(r"#pragma omp parallel\b(?! for)", rf"\g<0> firstprivate({names})", kernel[0])


@contextmanager
def configured(settings: Mapping[str, Any]) -> Iterator[None]:
    """Apply Inductor's ``settings``, and have it write code that also holds for sizes of 1."""
    from torch._inductor import config

    with (
        config.patch(dict(settings)),
        cast(Any, shapes_config).patch(backed_size_oblivious=True),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


@cache
def has_code_for(op: Any) -> bool:
    """Whether Inductor writes code for an elementwise op, and does not merely call ATen."""
    from torch._inductor import lowering
    from torch._inductor.decomposition import select_decomp_table

    is_lowered = op in lowering.lowerings and op not in lowering.fallbacks
    return is_lowered or op in select_decomp_table() or bool(op._can_decompose())


def describe_target(device: torch.device) -> object:
    """What generated code depends on: versions, Inductor's settings, and the processor."""
    from torch._inductor import config

    settings: Any = config
    target: object = platform.machine(), cpu_features(), torch.backends.cpu.get_cpu_capability()
    if device.type != "cpu":
        kind = torch.get_device_module(device)
        target = kind.get_device_name(device), importlib.import_module("triton").__version__
    versions = sys.version, torch.__version__, torch.version.git_version
    return versions, target, sorted(settings.save_config_portable().items())


def load_guards(guards: str) -> Callable[[Sequence[int]], bool]:
    code, functions = compile(guards, "<guards>", "eval"), dict(symbolic_shapes.SYMPY_INTERP)

    def accepts(numbers: Sequence[int]) -> bool:
        return bool(eval(code, functions, {"L": {f"t{i}": n for i, n in enumerate(numbers)}}))

    return accepts


def around_cpp(parameters: Sequence[str], source: str) -> GeneratedCode:
    """Wrap the C++ function ``kernel`` as Inductor wraps those that it generates."""
    kernel = f"async_compile.cpp_pybinding({list(parameters)}, r'''{source}''')"
    return GeneratedCode(f"kernel = {kernel}\ncall = lambda args: kernel(*args)\n", "True")


def build_libraries(source: str, folder: Path) -> str:
    """Compile the C++ in generated source into ``folder``. Return source that loads it from there.

    Inductor trusts any file that its own cache has under the name of the code. A random comment
    gives each build a new name. Triton's kernels stay in the source, and go through Triton's cache.
    """
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    def build(call: re.Match[str]) -> str:
        types, code = ast.literal_eval(call[1])
        kernel = CppPythonBindingsCodeCache.load_pybinding(types, f"// {uuid.uuid4()}\n{code}")
        library, name = Path(kernel.__self__.__file__), kernel.__self__.key
        shutil.move(library, folder / f"{name}.so")
        shutil.move(library.with_suffix(".cpp"), folder / f"{name}.cpp")
        return f"load_library({name!r})"

    return _CPP_KERNEL.sub(build, source)


def load_code(path: Path) -> Callable[[list[Any]], object]:
    """Load what :func:`build_libraries` has returned, from a file beside the libraries."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    def load_library(name: str) -> Any:
        library = str(path.with_name(f"{name}.so"))
        return CppPythonBindingsCodeCache._load_library_inner(library, name).kernel

    scope: dict[str, Any] = {"__name__": "fxvae_kernel", "load_library": load_library}
    exec(compile(path.read_text("utf-8"), path, "exec"), scope)
    call: Callable[[list[Any]], object] = scope["call"]
    return call
