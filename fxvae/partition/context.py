"""The interface between a rule and the planner."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import cached_property
from typing import Any

from torch import fx

from fxvae.geometry.indices import RankRegions, Shape, bounds_within
from fxvae.geometry.layout import Layout
from fxvae.ir.instructions import Buffer, PerRank, trim
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import arguments
from fxvae.ir.plan import Payload, Rewrite
from fxvae.ir.types import TensorType
from fxvae.partition.plan_builder import Buffers, PlanBuilder
from fxvae.partition.value import RegionRequest, RuleResult, Value, map_values
from fxvae.support._torch.dispatch import schema_of
from fxvae.support.trees import leaves, map_leaves


class Unsplittable(Exception):
    """Raised by a rule that cannot keep its operands sharded, so that the op is gathered.

    The message completes the sentence "Cannot split the op: ...".
    """


class RuleContext:
    """Gives a rule the arguments of one node, and the means to say what each rank does for it."""

    def __init__(self, node: fx.Node, values: Mapping[fx.Node, Any], builder: PlanBuilder) -> None:
        self.node = node
        self.target: Any = node.target
        self.builder = builder
        self.rewrite: Rewrite | None = None
        self.reason = ""
        self.payload = Payload.SHARDS
        self._values = values
        #: The tensor arguments, without repeats.
        self.operands: list[Value] = leaves([values[n] for n in node.all_input_nodes], Value)

    def __getitem__(self, name: str) -> Any:
        """Return the argument of this name in the op's schema. A tensor is a :class:`Value`."""
        return self.args[name]

    @cached_property
    def args(self) -> dict[str, Any]:
        """All arguments by name, with defaults filled in."""
        return self._with_values(arguments(self.node))

    @property
    def given(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, as the program passes them."""
        return self._with_values(self.node.args), self._with_values(self.node.kwargs)

    @property
    def input(self) -> Value:
        """The first tensor argument."""
        return self.operands[0]

    @property
    def type(self) -> TensorType:
        """The type of the first result."""
        return leaves(info_of(self.node).type, TensorType)[0]

    @property
    def shape(self) -> Shape:
        """The global shape of the first result."""
        return self.type.shape

    @property
    def is_differentiated(self) -> bool:
        """Whether a gradient passes through the op, which then must be that of one device too."""
        return info_of(self.node).is_differentiated

    def uses_result(self, index: int) -> bool:
        """Whether the program reads result ``index`` of an op that has several."""
        return any(user.args[1] == index for user in self.node.users)

    def note(self, rewrite: Rewrite, reason: str, payload: Payload = Payload.SHARDS) -> None:
        """Record the rewrite and its reason for reports, and the payload for later passes."""
        self.rewrite, self.reason, self.payload = rewrite, reason, payload

    def fetch(
        self, value: Value, regions: RankRegions | Layout | None = None, fill: float | None = None
    ) -> Buffer:
        """Give each rank a region of ``value``, by default its own shard.

        Indices outside the tensor read as ``fill``. Data that other ranks hold is exchanged.
        """
        regions = regions or value.layout
        shards = regions.shards if isinstance(regions, Layout) else regions
        return self.builder.fetch(RegionRequest(value, shards, fill))[0]

    def call(self, returns: Buffers, /, **changed: object) -> Buffers:
        """Have each rank run the op itself, with the named arguments changed.

        ``returns`` gives the buffers of the results, and is handed back. A tensor argument that is
        not changed is replicated first.
        """
        given = self._substitute(changed) if changed else self.given
        rest = list(dict.fromkeys(leaves(given, Value)))
        requests = (RegionRequest(value, value.layout.replicated().shards) for value in rest)
        replicas = dict(zip(rest, self.builder.fetch(*requests), strict=True))
        args, kwargs = map_values(replicas.__getitem__, given)
        return self.builder.append(self.target, args, kwargs, returns)

    def run(self, layout: Layout | None = None, /, **changed: object) -> RuleResult:
        """Like :meth:`call`, but return values with ``layout``, which by default is replicated."""
        results = self.new_results(layout)
        self.call(map_values(self.fetch, results), **changed)
        return results

    def new_results(self, layout: Layout | None = None, owner: int | None = None) -> RuleResult:
        """Make a value with a new buffer for each result. Those of another shape are replicated."""

        def new(type_: TensorType) -> Value:
            fitting = layout if layout and layout.shape == type_.shape else None
            value = Value(type_, fitting or Layout(type_.shape, self.builder.grid), owner=owner)
            value.materialized[value.regions, None] = Buffer.holding(value.regions, type_)
            return value

        return map_leaves(new, info_of(self.node).type, TensorType)

    def compute(self, layout: Layout, function: Callable[..., Any], *args: object) -> Value:
        """Make the shards of the result by calling another op, or a formula made of ops."""
        shards = Buffer.holding(layout.shards, self.type)
        return Value.of(layout, self.builder.call(function, *args, returns=shards))

    def trim(self, buffer: Buffer, made: RankRegions, kept: RankRegions) -> Buffer:
        """Slice the boxes ``kept`` out of ``buffer``, which holds the larger boxes ``made``."""
        if made == kept:
            return buffer
        bounds = PerRank(map(bounds_within, kept, made))
        return self.builder.call(trim, buffer, bounds, returns=Buffer.holding(kept, buffer))

    def _with_values(self, tree: Any) -> Any:
        return map_leaves(self._values.__getitem__, tree, fx.Node)

    def _substitute(self, changed: dict[str, object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments with some replaced by name, positional wherever that is allowed."""
        args, kwargs = self.given
        declared = schema_of(self.target).arguments
        names = [argument.name for argument in declared if not argument.kwarg_only]
        given = dict(zip(names, args, strict=False)) | kwargs | changed
        count = max((i + 1 for i, name in enumerate(names) if name in given), default=0)
        return tuple(given.pop(name, self[name]) for name in names[:count]), given


def require_unsharded(value: Value, dims: Container[int], verb: str) -> None:
    """Raise :func:`sharded_dim_error` if ``value`` is sharded along one of ``dims``."""
    for dim in value.layout.sharded_dims:
        if dim in dims:
            raise sharded_dim_error(value, dim, verb)


def sharded_dim_error(value: Value, dim: int, verb: str) -> Unsplittable:
    """Make an error that names the action, the sharded dim of the operand, and its cuts."""
    cuts = " and ".join(str(s) for s in value.layout.shardings if s and s.dim == dim)
    return Unsplittable(f"it {verb} along dim {dim} of {value.type}, which is cut at {cuts}")
