"""Rules for Ascend's fused ops, for models that call torch_npu directly.

They are registered by name, so torch_npu need not be installed.
"""

from __future__ import annotations

from typing import TypeVar

from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import aten
from fxvae.ir.plan import Rewrite
from fxvae.partition.context import RuleContext, Unsplittable, require_unsharded
from fxvae.partition.registry import rule
from fxvae.partition.rules.norm import normalise_groups, normalise_trailing
from fxvae.partition.strategies.aligned import Dims, Operand, fetch_aligned
from fxvae.partition.value import RuleResult, Value

T = TypeVar("T", Buffer, Value)

#: Arguments with a value for each pair of query and key, in their last two dims.
_PER_SCORE = ("atten_mask", "pse_shift", "pse")
_BAND = ("pre_tokens", "next_tokens", "pre_tockens", "next_tockens")  # The vendor's spellings.


@rule(
    "npu::npu_fusion_attention",
    "npu::npu_prompt_flash_attention",
    "npu::npu_fused_infer_attention_score",
)
def attention(op: RuleContext) -> RuleResult:
    """As in torch's attention, queries stay on their rank, and keys and values are gathered."""
    query, letters = op["query"], op["input_layout"]
    if letters not in ("BNSD", "BSND", "BSH"):
        raise Unsplittable(f"its layout is {letters}, and only BNSD, BSND and BSH have a rule")
    tokens = letters.index("S")
    require_unsharded(query, set(range(query.ndim)) - {0, tokens}, "needs whole heads")
    _refuse_positional(op, query.shape[tokens], op["key"].shape[tokens])

    def dims(name: str, value: Value) -> Dims:
        if name in _PER_SCORE:
            return [*[0, None][: value.ndim - 2], tokens, None]
        follows = (0, tokens) if name == "query" else (0,)
        return [dim if dim in follows else None for dim in range(value.ndim)]

    layout = Operand(query, dims("query", query)).layout_in(op.shape)
    if tokens in layout.sharded_dims:
        op.note(Rewrite.GATHER_KV, "each query reads the keys and values of all ranks")
    return _run(op, layout, **fetch_aligned(op, layout, dims))


def _refuse_positional(op: RuleContext, queries: int, keys: int) -> None:
    """Refuse arguments that depend on a query's position, since each rank counts from 0.

    A mask with an entry for each query and key is fine, as it is sharded with the queries.
    """
    for name, value in op.args.items():
        if name in _PER_SCORE and value is not None:
            if value.shape[-2:] != (queries, keys):
                raise Unsplittable(f"its {name} is compressed or padded")
        elif isinstance(value, Value | list) and name not in ("query", "key", "value"):
            raise Unsplittable(f"it is given {name}")
    if op.args.get("keep_prob", 1) != 1:
        raise Unsplittable("its dropout draws random numbers in the order of the unsharded tensor")
    # Mode 0 with a mask also skips what lies outside a band about the diagonal. Mode 1 does not.
    banded = any(op.args.get(name, queries + keys) < max(queries, keys) for name in _BAND)
    if op["sparse_mode"] > 1 or (op["sparse_mode"] == 0 and banded and op["atten_mask"]):
        raise Unsplittable("its sparse_mode masks by position; pass a full mask with sparse_mode=1")


@rule("npu::npu_rms_norm")
def rms_norm(op: RuleContext) -> RuleResult:
    x, gamma = op.input, op["gamma"]
    dims = range(x.ndim - gamma.ndim, x.ndim)
    if not x.layout.shards_any(dims):
        return _run(op, x.layout, input=op.fetch(x))
    return _first(op, normalise_trailing(op, dims, (gamma, None), op["epsilon"], centred=False))


@rule("npu::npu_group_norm_silu")
def group_norm_silu(op: RuleContext) -> RuleResult:
    """Run the norm and the SiLU apart, as the fused kernel would use one shard's statistics."""
    x = op.input
    if x.layout.sharded_dims == (0,):
        return _run(op, x.layout, input=op.fetch(x))
    normal = normalise_groups(op, op["group"])
    return _first(op, op.compute(x.layout, aten.silu.default, op.fetch(normal)))


def _run(op: RuleContext, layout: Layout, **operands: object) -> RuleResult:
    shards = Buffer.holding(layout.shards, op.type)
    op.call(_first(op, shards), **operands)
    return _first(op, Value.of(layout, shards))


def _first(op: RuleContext, result: T) -> T | tuple[T | None, ...]:
    """Put None after ``result`` for the op's other results, which are statistics for backward."""
    if not isinstance(info_of(op.node).type, tuple):
        return result
    others: range = range(1, len(info_of(op.node).type))
    if any(map(op.uses_result, others)):
        raise Unsplittable("the model reads its statistics")
    return (result, *(None for _ in others))
