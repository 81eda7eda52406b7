"""Takes one of Dynamo's graphs, while Dynamo still knows how it came about."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fxvae.capture.trace import DynamoGraph
from fxvae.frontend.compiled_function import CompiledFunction
from fxvae.frontend.tiling import tiling_hints
from fxvae.options import Options
from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dynamo import spare_a_recompile
from fxvae.support._torch.guards import add_missing_guards


@explaining_missing_names()
def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None,
    mode: str | None = None,
    *,
    keeps_results: bool = False,
    may_share_output: bool = False,
) -> Callable[..., Any]:
    """Return the function that Dynamo calls in place of ``module``.

    With ``keeps_results``, what it returns may stay sharded like what it stores. With
    ``may_share_output``, all ranks get its outputs unless the caller alone needs them.
    """
    # Past its limit of recompiles Dynamo would run the model unsplit, so ours do not count.
    spare_a_recompile()
    add_missing_guards(module)
    is_overlap = isinstance(options, Mapping) and options.get("strategy") == "overlap"
    dynamo_graph = DynamoGraph(module, example_inputs, resizable=is_overlap)
    if may_share_output and (dynamo_graph.graph_break or not all(dynamo_graph.returned)):
        options = {**(options or {}), "output": "all"}
    if keeps_results:
        dynamo_graph.returned = [False] * len(dynamo_graph.returned)
    hints = tiling_hints(module)
    compiled: CompiledFunction | None = None

    # All work waits for the first call: Dynamo would wrap an error raised here in one of its own.
    @explaining_missing_names()
    def run(*args: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            parsed = Options.parse({"mode": mode, **(options or {})})
            compiled = CompiledFunction(dynamo_graph, parsed, hints)
        return compiled(*args)

    return run
