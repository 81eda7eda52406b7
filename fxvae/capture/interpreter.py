"""Runs the nodes of Dynamo's graph under a recorder."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fxvae.capture.recorder import Recorder
from fxvae.capture.training import TrainingRecorder
from fxvae.errors import CaptureError
from fxvae.ir.metadata import info_of
from fxvae.ir.provenance import describe, source_line
from fxvae.support._torch.autograd import function_operands, starts_differentiating
from fxvae.support._torch.dispatch import DATA_DEPENDENT_ERRORS, tree_flatten, tree_unflatten


class NeedsValue(CaptureError):
    """A size or a Python number is computed from a tensor."""


class Tracer(fx.Interpreter):
    """Runs Dynamo's graph node by node, and tells the recorder where each op comes from.

    The graph's generated Python is not used, because FX prints ``(-1) ** x`` as ``-1 ** x``.
    """

    def __init__(
        self, module: fx.GraphModule, recorder: Recorder, region: str | None = None
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._recorder = recorder
        self._region = region
        # Before any node runs, since some change torch's state for later ones to restore.
        if start := next((n for n in module.graph.nodes if starts_differentiating(n.target)), None):
            raise CaptureError(
                f"Cannot split a function that takes derivatives by itself ({source_line(start)}), "
                "with torch.func or in forward mode. Call backward on its result instead, or put "
                "that part under torch.compiler.disable, where it runs unsplit."
            )

    def run_node(self, n: fx.Node) -> Any:
        source = info_of(n).source
        self._recorder.source = source._replace(checkpoint=self._region or source.checkpoint)
        try:
            return super().run_node(n)
        except DATA_DEPENDENT_ERRORS:
            raise NeedsValue(
                f"Cannot plan {describe(n)}: a size or a Python number depends on a tensor's "
                "values. A plan has fixed sizes, so torch.compile must break the graph there. It "
                "does unless fullgraph=True or one of Dynamo's capture_* settings forbids that."
            ) from None

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target == "item" and not isinstance(args[0], Tensor):
            return args[0]
        return super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        name = target.name() if getattr(target, "namespace", "") == "higher_order" else None
        if name in ("wrap", "tag_activation_checkpoint"):  # These only mark a subgraph.
            region = None if name == "wrap" else str(len(recorder.graph.nodes))
            return Tracer(args[0], recorder, region).run(*args[1:])
        if name == "register_hook":
            if isinstance(recorder, TrainingRecorder):
                recorder.add_hook(args[0], args[1], args[2:])
            return args[0]
        if name == "autograd_function_apply" and isinstance(recorder, TrainingRecorder):
            return self._apply_function(recorder, *args, **kwargs)
        if target is operator.getitem and isinstance(args[0], Tensor):
            args = _without_scalar_tensors(*args)
        if not (isinstance(recorder, TrainingRecorder) and torch.is_grad_enabled()):
            return super().call_function(target, args, kwargs)
        recorder.ran_function = False
        result = super().call_function(target, args, kwargs)
        if recorder.ran_function:
            recorder.obstacle = (
                "It calls an autograd.Function whose backward torch.compile was told not to "
                "trace. Leave out allow_in_graph, or use torch.compiler.disable in its place."
            )
        return result

    def _apply_function(
        self,
        recorder: TrainingRecorder,
        forward: fx.GraphModule,
        backward: fx.GraphModule,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Record a custom ``autograd.Function``: its forward op by op, and its backward whole."""
        given, inputs = function_operands(args, kwargs)
        source = recorder.source
        with torch.no_grad():
            returned, saved = Tracer(forward, recorder, self._region).run(*given)
        if not torch.is_grad_enabled():
            return returned
        recorder.source = source
        outputs, structure = tree_flatten(returned)
        results = recorder.define_backward(backward, inputs, outputs, saved)
        for place in kwargs.get("dirty_idx", ()):
            results[place] = outputs[place].copy_(results[place])
        for place in kwargs.get("non_differentiable_idx", ()):
            results[place] = outputs[place].detach()
        return tree_unflatten(results, structure)


def _without_scalar_tensors(x: Tensor, key: Any) -> tuple[Tensor, Any]:
    """Replace each scalar tensor in an index with an ``index_select``.

    ``x[key]`` would read such a tensor's value, which a fake tensor does not have.
    """
    if not isinstance(key, tuple | Tensor):
        return x, key
    items = list(key) if isinstance(key, tuple) else [key]
    for place, item in enumerate(items):
        if isinstance(item, Tensor) and item.ndim == 0 and item.dtype != torch.bool:
            from_end = any(other is ... for other in items[:place])
            passed = items[place:] if from_end else items[:place]
            dim = sum(other is not None for other in passed) * (-1 if from_end else 1)
            x, items[place] = x.index_select(dim, item.view(1) % x.shape[dim]), 0
    return x, tuple(items)
