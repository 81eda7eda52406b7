"""The compilers that run a rank's graph, each behind the protocol in ``target``.

``schedule`` is the main one: it runs a graph on kernels that serve every size. ``eager``
runs it op by op. ``whole_graph`` and ``ascend`` compile it at fixed sizes.

A new target is a module or folder here, a branch of :func:`choose_target`, and a value of the
option ``compiler``. It is imported only once it is chosen. May import ``lower`` and the layers
below it.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from fxvae.errors import OptionError
from fxvae.options import Options
from fxvae.support._torch.dispatch import trace_npu_tensors_as_contiguous
from fxvae.support._torch.dynamo import CUDA_GRAPHS, inductor_modes
from fxvae.support._torch.inductor import has_cpp_compiler, has_triton
from fxvae.support.once import warn_once
from fxvae.targets.eager import EagerTarget
from fxvae.targets.target import Target
from fxvae.targets.whole_graph import CallableTarget

# Dynamo traces a model before it calls the backend, so this cannot wait for a choice of target.
trace_npu_tensors_as_contiguous()


def choose_target(options: Options, device: torch.device) -> Target:
    """Return the target that the options ask for, with ``"auto"`` resolved for ``device``."""
    compiler = options.compiler
    if compiler == "auto":
        compiler = options.choices.compiler or _default_compiler(device)
    name = compiler if isinstance(compiler, str) else getattr(compiler, "__name__", repr(compiler))
    settings = {**_mode_settings(options.mode, name), **options.compiler_options}
    if callable(compiler):
        return CallableTarget(name, settings, compiler)
    if name == "eager" and device.type != "npu":
        return EagerTarget(name, settings)
    if name != "inductor":
        from fxvae.targets.ascend import AscendTarget, NpuEagerTarget

        return (NpuEagerTarget if name == "eager" else AscendTarget)(name, settings)
    if device.type == "npu":
        raise OptionError(
            'compiler="inductor" wants tensors channels-last, which an NPU rejects. Use '
            '"ascend_ge", "ascend_aclgraph" or "eager".'
        )
    # Inductor's mode "lite" leaves every op to ATen, and so has no kernels to share.
    if options.shapes == "static" or settings.get("fallback_by_default"):
        from fxvae.targets.whole_graph.inductor import InductorTarget

        return InductorTarget(name, settings)
    from fxvae.targets.schedule import ScheduleTarget

    return ScheduleTarget(name, settings)


def require_device(device_type: str) -> None:
    """Load the support for a kind of device that torch does not bring along."""
    if device_type == "npu":
        from fxvae.targets.ascend.vendor import require_npu

        require_npu()


def _default_compiler(device: torch.device) -> str:
    if device.type == "npu":
        return "ascend_ge"  # docs/ascend.md gives the reasons.
    if sys.platform == "win32" and device.type != "cpu" and not has_triton():
        return "eager"  # Torch brings no Triton along there.
    has_inductor = device.type in ("cuda", "xpu") or (device.type == "cpu" and has_cpp_compiler())
    return "inductor" if has_inductor else "eager"


def _mode_settings(mode: str, compiler: str) -> dict[str, Any]:
    """Return Inductor's settings in a mode of ``torch.compile``. CUDA graphs are not its job."""
    if mode == "default":
        return {}
    settings = {name: x for name, x in inductor_modes()[mode].items() if name != CUDA_GRAPHS}
    if settings and compiler != "inductor":
        warn_once(
            f"mode {mode}",
            f"mode={mode!r} is left out: it holds settings of Inductor, and the compiler here is "
            f"{compiler!r}. The call is split all the same.",
        )
        return {}
    return settings
