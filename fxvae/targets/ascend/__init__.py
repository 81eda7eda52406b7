"""The two Ascend compilers: GE graph mode (torchair) and ACL graph capture (npugraph_ex).

``legalize`` rewrites a rank's graph into the ops that a compiler accepts, as listed in
``dialects``, and refuses what ``check`` finds unsafe. The rewrites are in ``attention``,
``arithmetic``, ``movement`` and ``spatial``. ``compilers`` hands the result to the vendor's code,
which ``vendor`` imports on first use. ``capturing`` manages the memory of ACL graphs.

May import the layers below ``targets``, but needs nothing from the partitioner.
"""

from fxvae.targets.ascend.compilers import compile_aclgraph, compile_ge

#: What ``compiler="auto"`` means for npu tensors. docs/ascend.md gives the reasons.
DEFAULT = "ascend_ge"

__all__ = ["DEFAULT", "compile_aclgraph", "compile_ge"]
