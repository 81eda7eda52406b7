"""Runs the hooks that move or cast weights around a whole call, and not inside it.

Inside, each would break the graph, and each break costs a gather. The hooks are looked up on every
call, since users add them at any time and pipelines renew them after each run.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, CpuOffload, ModelHook, SequentialHook
from diffusers.hooks.group_offloading import (
    GroupOffloadingHook,
    LayerExecutionTrackerHook,
    LazyPrefetchGroupOffloadingHook,
)
from diffusers.hooks.layerwise_casting import LayerwiseCastingHook
from torch import nn

from fxvae.errors import InputError

_DIFFUSERS_HOOKS = (
    GroupOffloadingHook,
    LayerExecutionTrackerHook,
    LazyPrefetchGroupOffloadingHook,
    LayerwiseCastingHook,
)
#: Stands in for a hook. It is always the same object, so Dynamo's guards hold.
_IDLE = ModelHook()


@contextmanager
def weights_in_place(model: nn.Module) -> Iterator[torch.device | None]:
    """Bring in all weights, and idle their hooks. Gives the device that the hooks run on."""
    with ExitStack() as stack:
        devices, groups = set(), {}
        for module in model.modules():
            hook = vars(module).get("_hf_hook")
            # Diffusers runs the model's own hook, of any kind, at the start of decode and encode.
            if hook is not None and (module is model or _moves_weights(hook)):
                devices |= {getattr(each, "execution_device", None) for each in _parts(hook)}
                _run_accelerate_hook(stack, module, hook, is_root=module is model)
            for hook in _diffusers_hooks(module):
                _replace(stack, hook.fn_ref, "pre_forward", _IDLE.pre_forward)
                _replace(stack, hook.fn_ref, "post_forward", _IDLE.post_forward)
                if isinstance(hook, GroupOffloadingHook):
                    groups[id(hook.group)] = hook.group
                elif isinstance(hook, LayerwiseCastingHook):
                    hook.pre_forward(module)
                    stack.callback(hook.post_forward, module, None)
        for group in groups.values():
            devices.add(group.onload_device)
            stack.callback(group.offload_)
            group.onload_()
            if group.stream is not None:
                group.stream.synchronize()
        yield _only(devices - {None})


def _run_accelerate_hook(stack: ExitStack, module: nn.Module, hook: Any, is_root: bool) -> None:
    if hasattr(hook, "pre_forward"):
        hook.pre_forward(module)
    if not is_root:
        stack.callback(hook.post_forward, module, None)
    _replace(stack, module, "_hf_hook", _IDLE)


def _parts(hook: Any) -> list[Any]:
    if isinstance(hook, SequentialHook):
        return [part for each in hook.hooks for part in _parts(each)]
    return [hook]


def _moves_weights(hook: Any) -> bool:
    return all(isinstance(part, AlignDevicesHook | CpuOffload) for part in _parts(hook))


def _diffusers_hooks(module: nn.Module) -> list[Any]:
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    return [hook for hook in hooks.values() if isinstance(hook, _DIFFUSERS_HOOKS)]


def _replace(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _only(devices: set[Any]) -> torch.device | None:
    found = {torch.empty(0, device=device).device for device in devices}  # Fills in the index.
    if len(found) > 1:
        raise InputError(
            f"The VAE is spread over {', '.join(sorted(map(str, found)))}, but each rank needs all "
            "of it on one device. Load it without a device_map."
        )
    return next(iter(found), None)
