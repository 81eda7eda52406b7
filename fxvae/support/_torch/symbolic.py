"""Inductor's code generator on symbolic sizes and strides, without Dynamo or AOTAutograd."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxvae.support._torch import explaining_missing_names

with explaining_missing_names():
    from torch._C._dynamo.guards import _reinterpret_tensor
    from torch._dynamo.source import LocalSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental import _config as shapes_config
    from torch.fx.experimental import symbolic_shapes
    from torch.fx.experimental.proxy_tensor import make_fx

#: ``restrided(x, shape, strides, offset)`` is a quick ``as_strided``, which counts from ``x``.
restrided: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = _reinterpret_tensor

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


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
        source = LocalSource(f"number_{len(self._symbols)}")
        expression = self._env.create_symbol(
            hint, source, symbolic_shapes.DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
        )
        symbol = self._env.create_symintnode(expression, hint=hint, source=source)
        torch._check(symbol >= least)
        self._symbols.append(symbol)
        return symbol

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
        return GeneratedCode(wrapper.value, guards or "True")


@contextmanager
def configured(settings: Mapping[str, Any]) -> Iterator[None]:
    """Apply Inductor's ``settings``, and let no symbol be taken for more than 1."""
    from torch._inductor import config

    oblivious: Any = shapes_config
    with config.patch(dict(settings)), oblivious.patch(backed_size_oblivious=True):
        with torch.inference_mode(False), torch.no_grad():
            yield


def describe_target(device: torch.device) -> object:
    """What generated code depends on: versions, Inductor's settings, and the processor."""
    from torch._inductor import config, cpp_builder, cpu_vec_isa

    settings: Any = config
    common = sys.version, torch.__version__, torch.version.git_version
    if device.type == "cpu":
        processor = cpu_vec_isa.pick_vec_isa()
        compiler = cpp_builder.get_compiler_version_info(cpp_builder.get_cpp_compiler())
        target = str(processor), processor.build_arch_flags(), compiler
    else:
        import triton

        kind = torch.get_device_module(device)
        target = (
            kind.get_device_name(device),
            str(kind.get_device_capability(device)),
            triton.__version__,
        )
    return common, target, sorted(settings.save_config_portable().items())


def cache_folder() -> Path:
    """Where Inductor keeps what it has compiled."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def load_guards(guards: str) -> Callable[[Sequence[int]], bool]:
    code, functions = compile(guards, "<guards>", "eval"), dict(symbolic_shapes.SYMPY_INTERP)

    def accepts(numbers: Sequence[int]) -> bool:
        return bool(eval(code, functions, {"L": {f"t{i}": n for i, n in enumerate(numbers)}}))

    return accepts


def load_code(path: Path, device: torch.device) -> Callable[[list[Any]], object]:
    """Load generated source. C++ is built beside it, unless it has been. Triton has its own cache."""
    from torch._inductor import config

    scope: dict[str, Any] = {"__name__": f"fxvae_kernel_{path.parent.stem}"}
    with ExitStack() as stack:
        if device.type == "cpu":
            stack.callback(os.environ.__setitem__, _CACHE_VARIABLE, str(cache_folder()))
            os.environ[_CACHE_VARIABLE] = str(path.parent)
            if any(path.parent.rglob("*.so")):  # Finding the precompiled header takes a second.
                stack.enter_context(config.patch(cpp_cache_precompile_headers=False))
        exec(compile(path.read_text("utf-8"), path, "exec"), scope)
    call: Callable[[list[Any]], object] = scope["call"]
    return call
