"""The grid, and the first cuts: those of the program's inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import fx

from fxvae.errors import OptionError
from fxvae.geometry.grid import Grid, choose_grid, even_cuts
from fxvae.geometry.layout import Layout, Split
from fxvae.options import Options
from fxvae.program import Program, TensorType, type_of


@dataclass(frozen=True)
class Entry:
    """Cuts inputs of all scales at the same places of the picture."""

    grid: Grid
    #: The dim that each axis of the grid cuts.
    dims: tuple[int, int]
    #: The size of the main input along each axis, and how many of its indices stay together.
    sizes: tuple[int, int]
    grain: int
    activations: frozenset[fx.Node]

    def layout(self, type_: TensorType) -> Layout:
        """Dims that the tensor lacks stay whole."""
        splits: list[Split | None] = []
        for dim, main, parts in zip(self.dims, self.sizes, self.grid, strict=True):
            size = type_.shape[dim] if -type_.ndim <= dim < type_.ndim else 1
            if size <= 1 or parts == 1:
                splits.append(None)
                continue
            cells = even_cuts(-(-main // self.grain), parts)
            cuts = tuple(min(cell * self.grain, main) * size // main for cell in cells)
            splits.append(Split(dim % type_.ndim, cuts))
        return Layout(type_.shape, self.grid, tuple(splits))


def plan_entry(program: Program, world_size: int, options: Options) -> Entry:
    dims = options.split_dims[0], options.split_dims[-1]
    is_default = options.split_dims == Options.split_dims
    # By default only images and videos are cut, which leaves embeddings and masks alone.
    needed = 4 if is_default else max(dim + 1 if dim >= 0 else -dim for dim in dims)
    inputs = zip(program.inputs, program.activations, strict=True)
    kernels = _kernel_sources(program)
    data = (node for node, is_data in inputs if is_data and node not in kernels)
    activations = [node for node in data if type_of(node).ndim >= needed]
    types = [type_of(node) for node in activations]
    main = max(types, key=lambda type_: type_.numel, default=None)
    if main is None:
        grid = options.grid or Grid(world_size, 1)
        return Entry(grid, dims, (1, 1), 1, frozenset())
    if len(options.split_dims) == 2 and dims[0] % main.ndim == dims[1] % main.ndim:
        raise OptionError(f"split_dims={options.split_dims} names one dim of {main} twice.")

    sizes = main.shape[dims[0]], main.shape[dims[1]]
    others = [t for t in (*types, *map(type_of, program.outputs)) if t.ndim == main.ndim]
    grain = _grain(sizes, [(t.shape[dims[0]], t.shape[dims[1]]) for t in others], world_size)
    if len(options.split_dims) == 1:
        grid = options.grid or Grid(world_size, 1)
    else:
        cells = (-(-size // grain) for size in sizes)
        grid = options.grid or choose_grid(world_size, *cells)
    return Entry(grid, dims, sizes, grain, frozenset(activations))


def _kernel_sources(program: Program) -> set[fx.Node]:
    """What the kernels of convolutions are made from. A kernel need not be a parameter."""
    sources: set[fx.Node] = set()
    for node in reversed(program.graph.nodes):
        if node.target is torch.ops.aten.convolution.default:
            sources.add(node.args[1])
        elif node in sources:
            sources.update(node.all_input_nodes)
    return sources


def _grain(sizes: tuple[int, int], others: list[tuple[int, int]], ranks: int) -> int:
    """An encoder's total stride. Cuts at multiples of it fall between pixels at every scale."""
    grain = 1
    for other in others:
        if math.prod(other) < ranks:
            continue
        row, column = (_stride(size, small) for size, small in zip(sizes, other, strict=True))
        if row == column:
            grain = max(grain, row)
    return grain


def _stride(size: int, small: int) -> int:
    if size <= small:
        return 1
    return size // small if size % small == 0 else 1 << round(math.log2(size / small))
