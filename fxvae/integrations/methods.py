"""What stands in for ``decode`` or ``encode`` on a parallelized VAE."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from fxvae._torch.dispatch import tree_map
from fxvae.backend import vae_pp
from fxvae.integrations.offloading import weights_in_place
from fxvae.runtime.observation import Observation, observe
from fxvae.runtime.warning import warn_once


class SplitMethod:
    """Calls a method of ``vae`` compiled, and hands what it observed to ``report``.

    With ``fills_blanks``, a rank that gets no picture gets one black pixel for each sample:
    pipelines cannot post-process an empty batch.
    """

    def __init__(
        self,
        vae: nn.Module,
        name: str,
        options: Mapping[str, Any],
        report: Callable[[Observation], None] = lambda _: None,
        fills_blanks: bool = False,
    ) -> None:
        #: The method as it was. ``explain`` and its like trace this one.
        self.unsplit: Callable[..., Any] = getattr(
            present := getattr(vae, name), "unsplit", present
        )
        functools.update_wrapper(self, self.unsplit, updated=())
        self._vae, self._name, self._report = vae, name, report
        self._fills_blanks = fills_blanks
        self._signature = inspect.signature(self.unsplit)
        self._compiled = torch.compile(
            _with_own_code(self.unsplit, name), backend=vae_pp, dynamic=False, options=dict(options)
        )

    @torch.compiler.disable(recursive=True)  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Dynamo traces again for each way to spell the same arguments, so there is only one.
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
        with observe() as seen, weights_in_place(self._vae) as device:
            self._report(seen)
            if device is not None:
                args, kwargs = send_to_device((args, kwargs), device)
            result = self._compiled(*args, **kwargs)
        if seen.explanation is None:
            warn_once(
                "no graph",
                f"{type(self._vae).__name__}.{self._name} ran unsplit, as torch.compile made no "
                "graph of it. Is compilation switched off, as by TORCHDYNAMO_DISABLE?",
            )
        return tree_map(functools.partial(_filled, args), result) if self._fills_blanks else result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the VAE gets its own plain method, and not one that runs on our weights."""
        return getattr, (self._vae, self._name)


def _filled(args: Sequence[Any], x: Any) -> Any:
    if isinstance(x, Tensor) and x.ndim >= 4 and not len(x):
        return x.new_zeros(len(args[0]), *x.shape[1:-2], 1, 1)
    return x


def _with_own_code(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Dynamo keeps graphs, and counts recompiles, by code object. Through a decorator, all the
    VAEs of diffusers share one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=name)
    return call
