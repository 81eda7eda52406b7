"""The ``vae_pp`` backend of ``torch.compile``, which finds it as an entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx

from fxvae.api.debugging import report_plans_on_request
from fxvae.errors import FxvaeError
from fxvae.frontend.backend import Backend
from fxvae.frontend.ranks import RealRanks
from fxvae.options import Options
from fxvae.runtime.dispatch import device_of
from fxvae.runtime.sync import heartbeat
from fxvae.support._torch import frames
from fxvae.support._torch.dynamo import spare_a_recompile
from fxvae.targets.whole_graph.cache import forget_compiled
from fxvae.workers.controller import dismiss_shared, shared_controller

# torch.compile imports this module before its first trace, which may be long, or give no graph.
heartbeat.start()
frames.watch()
report_plans_on_request()


def vae_pp(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Split one of Dynamo's graphs across the ranks of the process group.

    Args:
        module: The graph, which ``torch.compile`` passes.
        example_inputs: Its inputs, which ``torch.compile`` passes.
        options: The ``options`` of ``torch.compile``. docs/reference.md lists them.
        mode: The ``mode`` of ``torch.compile``. It applies where the compiler is Inductor.

    Example:
        >>> vae.decode = torch.compile(vae.decode, backend="vae_pp", options={"grid": (2, 2)})
        >>> vae.decode = torch.compile(vae.decode, backend="vae_pp", options={"devices": "all"})
    """
    try:
        parsed = Options.parse({"mode": mode, **(options or {})}, controllers=["devices"])
        if parsed.devices:
            parsed = shared_controller(parsed, device_of(example_inputs)).taking_over(parsed)
    except FxvaeError as error:  # Dynamo would wrap it in one of its own, so the call raises it.
        refusal = error

        def refuse(*_: Any) -> NoReturn:
            raise refusal

        spare_a_recompile()
        return refuse
    return Backend(parsed, RealRanks())(module, example_inputs)


def _reset() -> None:
    """Free what the backend holds for compiled functions, as ``torch.compiler.reset()`` asks."""
    forget_compiled()
    dismiss_shared()


vae_pp.reset = _reset  # type: ignore[attr-defined]
