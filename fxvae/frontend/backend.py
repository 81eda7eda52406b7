"""Takes one of Dynamo's graphs, while Dynamo still knows how it came about."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxvae.capture.trace import DynamoGraph
from fxvae.frontend.compiled_function import CompiledFunction
from fxvae.frontend.tiling import tiling_hints
from fxvae.options import Options
from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dynamo import spare_a_recompile
from fxvae.support._torch.guards import add_missing_guards
from fxvae.support._torch.modes import without_function_modes


@explaining_missing_names()
def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    *,
    keeps_results: bool = False,
) -> Callable[..., Any]:
    """Return the function that Dynamo calls in place of ``module``.

    With ``keeps_results``, what it returns may stay sharded like what it stores.
    """
    # Past its limit of recompiles Dynamo would run the model unsplit, so ours do not count.
    spare_a_recompile()
    add_missing_guards(module)
    dynamo_graph = DynamoGraph(module, example_inputs, resizable=options.strategy == "overlap")
    if keeps_results:
        dynamo_graph.returned = [False] * len(dynamo_graph.returned)
    compiled = CompiledFunction(dynamo_graph, options, tiling_hints(module))

    # All work waits for the first call: Dynamo would wrap an error raised here in one of its own.
    @explaining_missing_names()
    @without_function_modes()
    def run(*args: Any) -> Any:
        return compiled(*args)

    return run
