"""The two Ascend compilers: GE graph mode (torchair) and ACL graph capture (npugraph_ex).

A rank's graph is checked (``check``), rewritten (``legalize``, into one of the ``dialects``)
and handed over (``compilers``). The rewrites are in ``attention``, ``arithmetic``, ``movement``
and ``spatial``. ACL graphs share the memory in ``capturing``. The vendor's packages are imported on
first use, by ``vendor``. Nothing here imports the partitioner.
"""

from fxvae.targets.ascend.compilers import compile_aclgraph, compile_ge

#: What ``compiler="auto"`` means for npu tensors. docs/ascend.md gives the reasons.
DEFAULT = "ascend_ge"

__all__ = ["DEFAULT", "compile_aclgraph", "compile_ge"]
