"""One node of the program, as its rule sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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
from fxvae.partition.plan_builder import PlanBuilder
from fxvae.partition.value import RegionRequest, Value
from fxvae.support._torch.dispatch import schema_of
from fxvae.support.trees import leaves, map_leaves


class Unsplittable(Exception):
    """A rule cannot keep these operands cut. The message continues "Cannot split the op: ..."."""


class RuleContext:
    """A node's arguments and results, and the means to say what each rank does for it."""

    def __init__(self, node: fx.Node, values: Mapping[fx.Node, Any], builder: PlanBuilder) -> None:
        self.node = node
        self.target: Any = node.target
        self.builder = builder
        self.rewrite: Rewrite | None = None
        self.reason = ""
        self.payload = Payload.SHARDS
        self._values = values
        #: Each tensor argument, once.
        self.operands: list[Value] = leaves([values[n] for n in node.all_input_nodes], Value)

    def __getitem__(self, name: str) -> Any:
        """The argument of this name in the op's schema. Tensors are :class:`Value` objects."""
        return self.args[name]

    @cached_property
    def args(self) -> dict[str, Any]:
        return self._with_values(arguments(self.node))  # type: ignore[no-any-return]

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
        first: TensorType = leaves(info_of(self.node).type, TensorType)[0]
        return first

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def uses_result(self, index: int) -> bool:
        """Whether the program reads this one of several results."""
        return any(user.args[1] == index for user in self.node.users)

    def note(self, rewrite: Rewrite, reason: str, payload: Payload = Payload.SHARDS) -> None:
        """Say which rewrite this is and why, for reports, and what it sends, for later passes."""
        self.rewrite, self.reason, self.payload = rewrite, reason, payload

    def fetch(
        self, value: Value, regions: RankRegions | Layout | None = None, fill: float | None = None
    ) -> Buffer:
        """Get each rank a region of ``value``, by default its own tile."""
        regions = regions or value.layout
        shards = regions.shards if isinstance(regions, Layout) else regions
        return self.builder.fetch(RegionRequest(value, shards, fill))[0]

    def call(self, returns: Any, /, **changed: Any) -> Any:
        """Run the op itself with some arguments changed. Tensors left unchanged come whole."""
        args, kwargs = self.given
        if changed:
            args, kwargs = self._substitute(args, kwargs, changed)
        rest = list(dict.fromkeys(leaves((args, kwargs), Value)))
        fetched = self.builder.fetch(
            *(RegionRequest(value, value.layout.replicated().shards) for value in rest)
        )
        whole = dict(zip(rest, fetched, strict=True))
        args, kwargs = map_leaves(lambda a: whole[a] if isinstance(a, Value) else a, (args, kwargs))
        self.builder.append(self.target, args, kwargs, returns)
        return returns

    def run(self, layout: Layout | None = None, /, **changed: Any) -> Any:
        """:meth:`call` the op to make the tiles of ``layout``, by default whole, of each result."""

        def blank(type_: TensorType | None) -> Value | None:
            if type_ is None:
                return None
            cut = layout if layout and layout.shape == type_.shape else None
            tiling = cut or Layout(type_.shape, self.builder.grid)
            return _value(type_, tiling, Buffer.holding(tiling.shards, type_))

        results = map_leaves(blank, info_of(self.node).type)
        self.call(map_leaves(lambda value: value and self.fetch(value), results), **changed)
        return results

    def compute(
        self, layout: Layout, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Value:
        """Make the tiles of the result by calling another op, or a function made of ops."""
        buffer = Buffer.holding(layout.shards, self.type)
        self.builder.append(function, args, kwargs, buffer)
        return self.result(layout, buffer)

    def trim(self, buffer: Buffer, made: RankRegions, kept: RankRegions) -> Buffer:
        """The boxes ``kept``, which lie inside the boxes ``made`` that ``buffer`` holds."""
        if made == kept:
            return buffer
        bounds = PerRank(map(bounds_within, kept, made))
        self.builder.append(trim, (buffer, bounds), {}, result := Buffer.holding(kept, buffer))
        return result

    def result(self, layout: Layout, buffer: Buffer) -> Value:
        """The value whose tiles ``buffer`` holds."""
        return _value(TensorType(layout.shape, buffer.dtype, buffer.device), layout, buffer)

    def _with_values(self, tree: Any) -> Any:
        return map_leaves(lambda a: self._values[a] if isinstance(a, fx.Node) else a, tree)

    def _substitute(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], changed: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        declared = schema_of(self.target).arguments
        names = [argument.name for argument in declared if not argument.kwarg_only]
        given = dict(zip(names, args, strict=False)) | kwargs | changed
        count = max((i + 1 for i, name in enumerate(names) if name in given), default=0)
        return tuple(given.pop(name, self[name]) for name in names[:count]), given


def _value(type_: TensorType, layout: Layout, shards: Buffer) -> Value:
    return Value(type_, layout, materialized={(layout.shards, None): shards})


def sharded_dim_error(value: Value, dim: int, verb: str) -> Unsplittable:
    """Such as "it sorts along dim 2 of float32[1, 4, 90, 160], which is cut at 0|45|90"."""
    cuts = " and ".join(str(s) for s in value.layout.shardings if s and s.dim == dim)
    return Unsplittable(f"it {verb} along dim {dim} of {value.type}, which is cut at {cuts}")
