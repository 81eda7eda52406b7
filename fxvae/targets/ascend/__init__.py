"""The two Ascend compilers: GE graph mode (torchair) and ACL graph capture (npugraph_ex).

``legalize`` rewrites a rank's graph into the ops that a compiler accepts, as listed in
``dialects``, and refuses what ``check`` finds unsafe. The rewrites are in ``attention``,
``arithmetic``, ``movement`` and ``spatial``, and ``lean`` tidies up after them. ``compilers`` hands
the result to the vendor's code, which ``vendor`` imports on first use and ``torchair`` reaches
into. ``graph_cache`` keeps what CANN compiles. As graphs run, ``capturing`` manages the memory of
ACL graphs, ``streams`` the stream of a GE graph, and ``reloading`` their communicator.

May import the layers below ``targets``, but needs nothing from the partitioner.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, fx

from fxvae.ir.ops import aten, calls_to
from fxvae.targets.ascend.attention import attention_op_by_op
from fxvae.targets.ascend.compilers import compile_aclgraph, compile_ge
from fxvae.targets.eager import EagerTarget
from fxvae.targets.target import Runner, blaming
from fxvae.targets.whole_graph import WholeGraphTarget

__all__ = ["AscendTarget", "NpuEagerTarget", "compile_aclgraph", "compile_ge"]


class AscendTarget(WholeGraphTarget):
    """``ascend_ge`` or ``ascend_aclgraph``. Both are for inference."""

    has_backward = False
    prepares_weights = compiles_slowly = launches_whole = True

    def compile_body(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        compile_ = compile_ge if self.name == "ascend_ge" else compile_aclgraph
        with blaming(self.name):
            return compile_(module, list(inputs), self.settings)


class NpuEagerTarget(EagerTarget):
    """``eager`` on an NPU, with attention that keeps to a memory limit."""

    def compile(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        for node in calls_to(module.graph, aten.scaled_dot_product_attention.default):
            node.target = attention_op_by_op
        return super().compile(module, inputs)

    compile_body = compile
