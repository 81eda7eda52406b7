"""Rules that cut a dim into overlapping frames, and that add such frames up again.

``F.unfold`` and ``F.fold`` are captured as one of these for each dim, and ``stft`` and ``istft`` as
one beside a Fourier transform of each frame.
"""

from __future__ import annotations

from fxvae.geometry.indices import Indices, along, extents
from fxvae.geometry.window import Window
from fxvae.ir.instructions import Buffer, PerRank
from fxvae.ir.ops import aten
from fxvae.ir.plan import Payload, Rewrite
from fxvae.partition.context import RuleContext
from fxvae.partition.registry import rule
from fxvae.partition.strategies.windowed import shard_under
from fxvae.partition.value import RuleResult, Value


@rule(aten.unfold.default)
def frames(op: RuleContext) -> RuleResult:
    """Each rank fetches the inputs under its own frames. A new last dim runs along each frame."""
    x = op.input
    dim, window = op["dimension"] % x.ndim, Window(op["size"], op["step"])
    others = [own for own in range(x.ndim) if own != dim]
    windowed = shard_under(op, {dim: window}, others, is_transposed=False)
    if reason := windowed.describe_halo():
        op.note(Rewrite.HALO, reason, Payload.HALO)
    sources = windowed.sources(tuple(shard[:-1] for shard in windowed.out.shards))
    return op.run(windowed.out, self=op.fetch(x, sources))


@rule(aten.unfold_backward.default)
def overlap_add(op: RuleContext) -> Value:
    """Each rank adds up the frames that reach its outputs, and trims what spills over."""
    ndim = op.type.ndim
    dim, window = op["dim"] % ndim, Window(op["size"], op["step"])
    others = [own for own in range(ndim) if own != dim]
    windowed = shard_under(op, {dim: window}, others, is_transposed=True)
    if reason := windowed.describe_halo():
        op.note(Rewrite.SLICE_AND_TRIM, reason, Payload.HALO)
    out = windowed.out
    sources = windowed.sources(out.shards, Window.transposed_sources)
    made = out.shards
    if dim in windowed.sharded:
        pairs = zip(out.shards, sources, strict=True)
        made = tuple(along(shard, dim, window.sources(source[dim])) for shard, source in pairs)
    fetched = op.fetch(
        op.input, tuple((*own, Indices.span(0, window.kernel)) for own in sources), 0
    )
    sizes = PerRank(list(extents(region)) for region in made)
    sums = op.call(Buffer.holding(made, op.type), grad_in=fetched, input_sizes=sizes)
    return Value.of(out, op.trim(sums, made, out.shards))
