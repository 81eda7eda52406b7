"""Chooses the rank grid, and how the program's inputs are sharded over it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

from torch import fx

from fxvae.cost.work import unsplit_work
from fxvae.errors import OptionError
from fxvae.geometry.grid import Cuts, Grid, choose_grid, even_cuts
from fxvae.geometry.indices import Shape
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.ir.metadata import type_of
from fxvae.ir.ops import arguments, aten, calls_to
from fxvae.ir.program import Program
from fxvae.ir.types import TensorType
from fxvae.options import Options

#: Among equally balanced grids, the one with the shortest seams wins even if they seem free.
_LEAST_SEAM_COST = 0.01


@dataclass(frozen=True)
class InputSharding:
    """Shards all inputs at the same relative positions, whatever their resolution."""

    grid: Grid
    #: For each axis of the grid: the dim that it shards, and its cuts in the largest input.
    dims: tuple[int, int]
    cuts: tuple[Cuts, ...]
    #: The inputs that are sharded. All others are replicated.
    activations: frozenset[fx.Node]
    #: Cuts fall on multiples of this many pixels, which make one pixel at the lowest resolution.
    alignment: int = 1

    def layout(self, type_: TensorType) -> Layout:
        """Return the layout of an input. Missing dims and dims of size 1 are not sharded."""
        shardings: list[DimSharding | None] = []
        for dim, cuts in zip(self.dims, self.cuts, strict=True):
            size = type_.shape[dim] if -type_.ndim <= dim < type_.ndim else 1
            scaled = tuple(cut * size // cuts[-1] for cut in cuts)
            is_sharded = size > 1 and len(cuts) > 2
            shardings.append(DimSharding(dim % type_.ndim, scaled) if is_sharded else None)
        return Layout(type_.shape, self.grid, tuple(shardings))


def input_shardings(program: Program, world_size: int, options: Options) -> list[InputSharding]:
    """List the input shardings that are worth planning.

    The first shards the image. A second, if there is one, also shards the batch.
    """
    dims = options.split_dims[0], options.split_dims[-1]
    is_default = options.split_dims == Options.split_dims
    # By default only images and videos are sharded, which leaves embeddings and masks alone.
    min_ndim = 4 if is_default else max(dim + 1 if dim >= 0 else -dim for dim in dims)
    kernels = _kernel_sources(program)
    data = (node for node in compress(program.inputs, program.activations) if node not in kernels)
    activations = [node for node in data if type_of(node).ndim >= min_ndim and type_of(node).numel]
    sharded = {program.inputs[i]: spec.layout for i, spec in program.sharded_inputs.items()}
    types = [type_of(node) for node in [x for x in activations if x not in sharded] or activations]
    earlier = max(sharded.values(), key=lambda layout: math.prod(layout.shape), default=None)
    main = max(types, key=lambda type_: type_.numel, default=None)
    working = options.working_ranks(world_size)

    def shard(
        grid: Grid, dims: tuple[int, int], sizes: Shape, alignments: Sequence[int]
    ) -> InputSharding:
        cuts = tuple(map(_aligned_cuts, sizes, alignments, grid, grid.first(working)))
        return InputSharding(grid, dims, cuts, frozenset(activations), max(alignments))

    if main is None:
        grid = earlier.grid if earlier else options.grid or Grid(world_size, 1)
        return [shard(grid, dims, (1, 1), (1, 1))]
    if len(options.split_dims) == 2 and dims[0] % main.ndim == dims[1] % main.ndim:
        raise OptionError(f"split_dims={options.split_dims} names one dim of {main} twice.")

    sizes = main.shape[dims[0]], main.shape[dims[1]]
    others = [t for t in (*types, *map(type_of, program.outputs)) if t.ndim == main.ndim]
    alignment = _alignment(sizes, [(t.shape[dims[0]], t.shape[dims[1]]) for t in others], working)
    if earlier:  # The grid is that of the inputs which arrive sharded.
        dims = _dims_like(earlier, dims) if len(earlier.shape) == main.ndim else dims
        sizes = main.shape[dims[0]], main.shape[dims[1]]
        return [shard(earlier.grid, dims, sizes, [alignment if dim else 1 for dim in dims])]
    if options.grid or len(options.split_dims) == 1:
        return [shard(options.grid or Grid(world_size, 1), dims, sizes, (alignment, alignment))]

    rows, cols = (-(-size // alignment) for size in sizes)
    seam_cost = _seam_cost(program, rows, cols, options)
    grids = (grid for grid in Grid.every(working) if world_size % grid.cols == 0)
    across = choose_grid(grids, rows, cols, seam_cost).cols
    shardings = [shard(Grid(world_size // across, across), dims, sizes, (alignment, alignment))]
    batch = math.gcd(main.shape[0], world_size)
    if batch > 1 and is_default and working == world_size and options.output != "local":
        longer = int(cols > rows)
        grid, sizes = Grid(batch, world_size // batch), (main.shape[0], sizes[longer])
        shardings.append(shard(grid, (0, dims[longer]), sizes, (1, alignment)))
    return shardings


def _dims_like(layout: Layout, usual: tuple[int, int]) -> tuple[int, int]:
    """Return the dims that gave ``layout``: the usual ones, or the batch and one of them."""
    rows, cols = layout.shardings
    if not rows or rows.dim or not layout.is_plain(0):
        return usual
    return 0, cols.dim - len(layout.shape) if cols and cols.dim else usual[1]


def _aligned_cuts(size: int, alignment: int, parts: int, working: int) -> Cuts:
    """Divide a dim as evenly as cuts at multiples of ``alignment`` allow."""
    cells = even_cuts(-(-size // alignment), parts, working)
    return tuple(min(cell * alignment, size) for cell in cells)


def _seam_cost(program: Program, rows: int, cols: int, options: Options) -> float:
    """Predict the time of the halos along one cell of a cut, relative to computing one cell.

    A cell is one pixel at the lowest resolution.
    """
    hardware = options.hardware_for(program.device.type)
    compute = unsplit_work(program) / hardware.multiply_adds_per_second / (rows * cols)
    halo = 0.0
    for node in calls_to(program.graph, aten.convolution.default):
        x, weight = (type_of(arguments(node)[name]) for name in ("input", "weight"))
        halo += x.nbytes / max(x.shape[-1], 1) * (weight.shape[-1] // 2) / rows
    return max(halo / hardware.link_bytes_per_second / compute if compute else 0, _LEAST_SEAM_COST)


def _kernel_sources(program: Program) -> set[fx.Node]:
    """Find the nodes that convolution kernels are computed from.

    A kernel need not be a parameter, so an input that feeds one is not taken for an image.
    """
    sources: set[fx.Node] = set()
    for node in reversed(program.graph.nodes):
        if node.target is aten.convolution.default:
            sources.add(node.args[1])
        elif node in sources:
            sources.update(node.all_input_nodes)
    return sources


def _alignment(sizes: tuple[int, int], others: list[tuple[int, int]], ranks: int) -> int:
    """Infer an encoder's total stride. Cuts at its multiples fall between pixels at every scale."""
    alignment = 1
    for other in others:
        if math.prod(other) < ranks:
            continue
        row, column = (_stride(size, small) for size, small in zip(sizes, other, strict=True))
        if row == column:
            alignment = max(alignment, row)
    return alignment


def _stride(size: int, small: int) -> int:
    """Guess the stride that shrinks ``size`` to ``small``: their ratio, or a power of 2 near it."""
    if size <= small:
        return 1
    return size // small if size % small == 0 else 1 << round(math.log2(size / small))
