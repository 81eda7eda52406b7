"""The reach that is read off a mask is all that the mask says, or else none is read."""

from functools import reduce

import pytest
import torch

from fxvae.capture.direct import record
from fxvae.geometry.reach import Reach
from fxvae.partition.registry import has_rule
from fxvae.simplify.masks import formulas, reach_of
from tests.models.neighbourhoods import window

ROWS, COLS = GRID = 7, 10
TOKENS = ROWS * COLS


def read(make_mask, grid):
    program = record(make_mask, (), {}, has_rule, []).program
    return reach_of(program.outputs[0], program.constants, grid, grid)


def dense(reach):
    def along(own):
        mask = torch.zeros(len(own), len(own), dtype=torch.bool)
        for row, start, stop in zip(mask, own.starts, own.stops, strict=True):
            row[start : stop : own.step] = True
        return mask

    return reduce(torch.kron, map(along, reach))


def distance(of=lambda token: token, tokens=TOKENS):
    return of(torch.arange(tokens))[:, None] - of(torch.arange(tokens))


def rows():
    return distance(lambda token: token // COLS)


def cols():
    return distance(lambda token: token % COLS)


def shifted_inward():
    y, x = torch.arange(TOKENS) // COLS, torch.arange(TOKENS) % COLS
    top, left = (y - 1).clamp(0, ROWS - 3)[:, None], (x - 2).clamp(0, COLS - 5)[:, None]
    return (y >= top) & (y < top + 3) & (x >= left) & (x < left + 5)


def by_coordinates(reduced):
    points = torch.stack(torch.meshgrid(*map(torch.arange, GRID), indexing="ij"), -1).view(-1, 2)
    return reduced((points[:, None] - points).abs())


def by_outer_product():
    down, across = (distance(tokens=size).abs() <= 2 for size in GRID)
    return (down[:, None, :, None] & across[:, None]).reshape(TOKENS, TOKENS)


def by_rows():
    mask = torch.full((TOKENS, TOKENS), -torch.inf)
    for row in range(TOKENS):
        mask[row, max(row - 3, 0) : row + 2] = 0
    return mask


def with_one_more(row, column):
    token = torch.arange(TOKENS)
    return (token[:, None] == row) & (token == column)


def hiding(where, fill=-torch.inf):
    return torch.zeros(TOKENS, TOKENS).masked_fill(where, fill)


ON_A_GRID = {
    "shifted inward": shifted_inward,
    "cut off at the edges": lambda: (rows().abs() <= 1) & (cols().abs() < 3),
    "windows": lambda: (
        (distance(lambda t: t // COLS // 3) == 0) * (distance(lambda t: t % COLS // 4) == 0)
    ),
    "dilated": lambda: (rows() >= 0) & (cols().abs() <= 4) & (cols() % 2 == 0),
    "what is hidden": lambda: ~((rows().abs() > 1) | (cols().abs() > 2)),
    "added": lambda: hiding(rows() < 0) + torch.where(cols().abs() < 2, 0, -torch.inf),
    "the least number": lambda: hiding(~shifted_inward(), torch.finfo().min)[None].expand(
        3, -1, -1
    ),
    "a distance": lambda: by_coordinates(lambda x: x.amax(-1) <= 2),
    "all coordinates": lambda: by_coordinates(lambda x: (x <= torch.tensor([1, 3])).all(-1)),
    "an outer product": by_outer_product,
}
IN_A_ROW = {
    "a band": lambda: distance().abs() <= 4,
    "triangles": lambda: torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril(2).triu(-5),
    "triangles of ones": lambda: torch.ones(TOKENS, TOKENS).tril().triu(-3).bool()[None, None],
    "scaled": lambda: (1 - (distance().abs() < 6).float()) * torch.finfo().min,
    "a square": lambda: distance() * distance() < 30,
    "chunks and their past": lambda: (distance(lambda t: t // 8) >= 0) & (distance() < 20),
    "a corner of a larger one": lambda: (distance(tokens=90).T.abs() < 3)[9:79, 8:78],
    "written row by row": by_rows,
}
UNREADABLE = {
    "a disc": lambda: rows() ** 2 + cols() ** 2 <= 4,
    "a cross": lambda: (rows() == 0) | (cols() == 0),
    "one far key": lambda: shifted_inward() | with_one_more(33, 69),
    "one hole": lambda: (distance().abs() <= 4) & ~with_one_more(40, 41),
    "a window that wraps": lambda: (distance() + 2) % TOKENS < 5,
    "integers that wrap": lambda: (distance().to(torch.int8) * 8).abs() < 20,
    "a query with no key": lambda: (distance() > 0) & (distance() < 4),
    "a bias": lambda: hiding(distance().abs() > 3) - distance().abs(),
    "a mild penalty": lambda: hiding(distance().abs() > 3, -100),
    "one for each head": lambda: distance().abs() <= torch.arange(1, 3).view(2, 1, 1),
    "noise": lambda: (distance().abs() <= 4) & (torch.rand(TOKENS) < 2),
}


@pytest.fixture(params=["computed", "as if too large to compute"])
def size(request, monkeypatch):
    if request.param != "computed":
        monkeypatch.setattr(formulas, "_SMALL", 1)


@pytest.mark.parametrize("name", ON_A_GRID | IN_A_ROW)
def test_the_reach_is_the_mask(name, size):
    make_mask, grid = (ON_A_GRID[name], GRID) if name in ON_A_GRID else (IN_A_ROW[name], (TOKENS,))
    mask = make_mask()
    expected = mask if mask.dtype == torch.bool else mask == 0
    assert (dense(read(make_mask, grid)) == expected).all()


@pytest.mark.parametrize("name", UNREADABLE)
def test_no_other_mask_has_a_reach(name, size):
    assert read(UNREADABLE[name], GRID) is read(UNREADABLE[name], (TOKENS,)) is None


def test_a_long_band_is_read_to_its_last_element():
    tokens = 50_000

    def band():
        return distance(tokens=tokens).abs() <= 100

    def with_a_hole():
        token = torch.arange(tokens)
        return band() & ((token[:, None] != 31_337) | (token != 31_340))

    (reach,) = read(band, (tokens,))
    assert str(reach) == "[1,[0,101],[0,1,100],[1,1,49799],[1,0,100]]"
    assert Reach.parse(str(reach)) == reach
    assert read(with_a_hole, (tokens,)) is None


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "settings", [(3, 1, 1), (4, 1, 2), (5, 2, 1), (4, 4, 1), (3, 3, 3), (20, 1, 1)]
)
def test_neighbourhoods_are_as_documented(settings, is_causal):
    reach = Reach.neighbourhood(14, *settings, is_causal)
    assert dense([reach]).equal(window(14, *settings, is_causal))
