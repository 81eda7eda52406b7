"""The compilers that run a rank's graph: eager, Inductor, Ascend's, or the user's own.

``generic`` makes Inductor's kernels serve every size. All others compile a graph at fixed sizes.
A new target is a module or folder here, a branch of ``_compile`` below, and a value of the
``compiler`` option. It is imported only once it is chosen. May import ``lower`` and the layers
below it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, fx

from fxvae.errors import CompilerError, FxvaeError, OptionError
from fxvae.ir.winograd import CONVOLUTION
from fxvae.options import Options
from fxvae.support._torch.dispatch import trace_npu_tensors_as_contiguous
from fxvae.support._torch.graph_module import with_code
from fxvae.support._torch.inductor import has_cpp_compiler
from fxvae.targets.eager import in_place
from fxvae.targets.onednn import transpose_for_onednn

Runner = Callable[..., Sequence[Tensor]]

# Dynamo traces a model before it calls the backend, so this cannot wait for a choice of compiler.
trace_npu_tensors_as_contiguous()


def require_device(device_type: str) -> None:
    """Load the support for a kind of device that torch does not bring along."""
    if device_type == "npu":
        from fxvae.targets.ascend.vendor import require_npu

        require_npu()


def choose_compiler(options: Options, device: torch.device) -> str | Callable[..., Runner]:
    """The compiler option, with ``"auto"`` resolved for ``device``."""
    if options.compiler != "auto":
        return options.compiler
    if device.type == "npu":
        from fxvae.targets import ascend

        return ascend.DEFAULT
    has_inductor = device.type in ("cuda", "xpu") or (device.type == "cpu" and has_cpp_compiler())
    return "inductor" if has_inductor else "eager"


def is_generic(options: Options, compiler: object) -> bool:
    """Whether a rank's graph runs on kernels that serve every size."""
    # Inductor's mode "lite" leaves every op to ATen, and so has no kernels to share.
    is_lite = options.compiler_options.get("fallback_by_default")
    return compiler == "inductor" and options.shapes == "generic" and not is_lite


def frees_donations(options: Options, compiler: object) -> bool:
    """Whether a donated input is freed after its last use, and not only after the call."""
    return compiler == "eager" or is_generic(options, compiler)


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Tensor], options: Options, device: torch.device
) -> Runner:
    """Hand one rank's graph to the chosen compiler, which may change it."""
    compiler = choose_compiler(options, device)
    with _blaming(compiler):
        return _compile(compiler, module, list(inputs), dict(options.compiler_options))


def compile_for_every_size(
    module: fx.GraphModule, inputs: Sequence[Tensor], options: Options
) -> Runner:
    """Make one rank's typed graph run on Inductor kernels that serve every size. It is changed."""
    with _blaming("inductor"):
        from fxvae.targets.schedule import compile_generic

        return compile_generic(module, inputs, options.compiler_options)


def load_kernels_for(module: fx.GraphModule) -> None:
    """Compile fxvae's own kernels that a graph calls, before any rank waits for this one."""
    if module.graph.find_nodes(op="call_function", target=CONVOLUTION):
        with _blaming("inductor"):
            from fxvae.targets.schedule.winograd import load_kernel

            load_kernel()


@contextmanager
def _blaming(compiler: object) -> Iterator[None]:
    try:
        yield
    except FxvaeError:
        raise
    except Exception as error:
        name = getattr(compiler, "__name__", compiler)
        raise CompilerError(
            f"The compiler {name!r} failed on this rank's graph: {type(error).__name__}: {error}\n"
            'With compiler="eager" the graph runs split, and uncompiled.'
        ) from error


def _compile(
    compiler: str | Callable[..., Runner],
    module: fx.GraphModule,
    inputs: list[Tensor],
    settings: dict[str, object],
) -> Runner:
    if callable(compiler):
        return compiler(with_code(module), inputs, **settings)
    if compiler == "eager":
        if settings:
            raise OptionError(f'compiler="eager" takes no compiler_options, but got {settings}.')
        transpose_for_onednn(module.graph, torch.contiguous_format)
        return in_place(module).forward
    if compiler == "inductor":
        from fxvae.targets.whole_graph.inductor import compile_inductor

        return compile_inductor(module, inputs, settings)
    from fxvae.targets import ascend

    compile_ = ascend.compile_ge if compiler == "ascend_ge" else ascend.compile_aclgraph
    return compile_(module, inputs, settings)
