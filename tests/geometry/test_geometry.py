"""Geometry against the same thing done with tensors of indices."""

import math
import random

import pytest
import torch

from fxvae.geometry.grid import Grid, choose_grid
from fxvae.geometry.indices import Indices, locate
from fxvae.geometry.layout import DimSharding, Layout
from fxvae.geometry.reshape import reshaped
from fxvae.geometry.routing import route
from fxvae.geometry.window import Window


@pytest.fixture
def rng():
    return random.Random(0)


def some_indices(rng, low, high):
    starts = [rng.randint(low, high) for _ in range(rng.randint(0, 4))]
    return Indices.join(range(start, min(start + rng.randint(0, 5), high)) for start in starts)


def some_layout(rng):
    shape, grid = tuple(rng.choice([2, 3, 4, 6, 7]) for _ in range(4)), Grid(3, rng.randint(1, 3))
    shardings = [
        DimSharding(dim, (0, *sorted(rng.choices(range(shape[dim] + 1), k=parts - 1)), shape[dim]))
        for dim, parts in zip(rng.sample(range(4), 2), grid, strict=True)
    ]
    return Layout(shape, grid, tuple(shardings))


def elements(shape, region):
    """The numbers of the elements in a region, in order."""
    x = torch.arange(math.prod(shape)).view(shape)
    for dim, indices in enumerate(region):
        x = x.index_select(dim, torch.tensor(list(indices), dtype=torch.long))
    return x.flatten().tolist()


def test_indices_behave_as_lists(rng):
    for _ in range(500):
        a, b = some_indices(rng, 0, 12), some_indices(rng, -4, 16)
        assert list(a & b) == sorted(set(a) & set(b))
        expected = [list(a)[i] if 0 <= i < len(a) else -1 for i in b]
        assert [max(i, -1) for i in a.at(b)] == expected


def test_locate_finds_each_index_or_calls_it_padding(rng):
    for _ in range(500):
        owners = [rng.randrange(3) for _ in range(12)]
        blocks = [[i for i in range(12) if owners[i] == block] for block in range(2)]
        wanted = some_indices(rng, -3, 15)
        segments = locate(wanted, [Indices.of(block) for block in blocks])
        found = [None if b is None else blocks[b][i] for b, at in segments for i in at]
        assert found == [i if 0 <= i < 12 and owners[i] < 2 else None for i in wanted]


def test_a_reshape_leaves_each_element_with_its_rank(rng):
    survived = 0
    for _ in range(300):
        layout = some_layout(rng)
        for _ in range(3):
            shape, left = [], math.prod(layout.shape)
            while left > 1:
                shape.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
                left //= shape[-1]
            if pair := reshaped(layout, tuple(shape)):
                before, layout = pair
                survived += 1
                for old, new in zip(before.shards, layout.shards, strict=True):
                    assert elements(before.shape, old) == elements(layout.shape, new)
    assert survived > 200


def test_a_slice_of_a_periodic_split_keeps_its_owners(rng):
    sharding = DimSharding(0, (0, 2, 2, 5))
    for _ in range(200):
        start = rng.randrange(33)
        size = rng.randint(2, 35 - start)
        for part in range(3):
            kept = sharding.owned(part, 35).shifted(-start) & Indices.span(0, size)
            assert sharding.shifted(-start, 35, size).owned(part, size) == kept


def test_a_route_delivers_each_wanted_element_once(rng):
    for _ in range(100):
        layout = some_layout(rng)
        want = tuple(tuple(some_indices(rng, 0, n) for n in layout.shape) for _ in layout.shards)
        way = route(layout.shards, want)
        for rank, wanted in enumerate(want):
            arrived = []
            for source, _, region in way.arriving(rank):
                arrived += (piece := elements(layout.shape, region))
                assert set(piece) <= set(elements(layout.shape, layout.shards[source]))
            assert sorted(arrived) == sorted(set(elements(layout.shape, wanted)))


def test_a_window_asks_for_the_span_that_its_outputs_read(rng):
    for _ in range(300):
        k, s, p, d = (rng.randint(low, 4) for low in (1, 1, 0, 1))
        outputs = Indices.span(start := rng.randint(0, 5), start + rng.randint(1, 5))
        read = [o * s - p + tap * d for o in outputs for tap in range(k)]
        assert Window(k, s, p, d).sources(outputs) == Indices.span(min(read), max(read) + 1)


@pytest.mark.parametrize(
    ("ranks", "size", "grid"),
    [(2, (32, 32), (2, 1)), (8, (1, 64), (1, 8)), (8, (166, 6), (8, 1)), (16, (64, 64), (4, 4))],
)
def test_the_grid_follows_balance_then_seams(ranks, size, grid):
    assert choose_grid(Grid.every(ranks), *size, seam_cost=0.01) == grid
