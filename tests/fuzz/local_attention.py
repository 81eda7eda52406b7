"""Local attention in generated programs: under masks of every kind, and as libraries' ops."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.fuzz.ops import family
from tests.models.neighbourhoods import comfy_na3d, natten

_MOST_TOKENS = 400


def masked(x, heads, sees, how):
    """Attend among the pixels of ``x``, where ``sees(query, key)`` says so."""
    pixels, count = x.movedim(1, -1), math.prod(x.shape[2:])
    q = pixels.reshape(len(x), count, heads, -1).transpose(1, 2)
    # In eager a boolean mask becomes infinities, for which the generator would drop the program.
    how = how if torch.compiler.is_compiling() else "added"
    if how == "flex" and not x.requires_grad:  # It has no backward on a CPU.
        blocks = create_block_mask(lambda b, h, i, j: sees(i, j), None, None, count, count, "cpu")
        mixed = flex_attention(q, q.cos(), q.sin(), block_mask=blocks)
    else:
        mask = sees(torch.arange(count)[:, None], torch.arange(count))
        if how == "added":
            mask = torch.zeros(count, count, dtype=x.dtype).masked_fill(~mask, -(2.0**101))
        mixed = F.scaled_dot_product_attention(q, q.cos(), q.sin(), mask)
    return mixed.transpose(1, 2).reshape(pixels.shape).movedim(-1, 1)


def by_library(x, heads, settings, how):
    q = x.movedim(1, -1).unflatten(-1, (heads, -1))
    if how == "comfy":
        mixed = comfy_na3d(q, q.cos(), q.sin(), settings[0], settings[3], None)
    else:
        mixed = natten(q, q.cos(), q.sin(), *settings, on_hopper=how == "hopper")
    return mixed.flatten(-2).movedim(-1, 1)


def in_runs(x, length, weight):
    """A layer on a few flattened pixels at a time."""
    flat = x.movedim(1, -1).flatten(1, -2)
    out = torch.empty_like(flat)
    for start in range(0, flat.shape[1], length):
        run = flat[:, start : start + length]
        out[:, start : start + length] = F.linear(run, weight).tanh() * run
    return out.unflatten(1, x.shape[2:]).movedim(-1, 1)


#: What the lines below call.
HELPERS = {each.__name__: each for each in (masked, by_library, in_runs)}


def _grid_and_heads(d, x):
    if x.ndim < 3 or math.prod(x.shape[2:]) > _MOST_TOKENS:
        raise ValueError
    return x.shape[2:], d.choice([n for n in (1, 2) if x.shape[1] % n == 0])


def _window(d, size, step):
    """A condition on one coordinate of the tokens ``i`` and ``j``. Each query sees itself."""
    a, b = (f"({token} // {step} % {size})" for token in "ij")
    width = d.randint(1, min(size, 5))
    first = f"({a} - {width // 2}).clamp(0, {size - width})"
    return d.choice(
        [
            f"({b} >= {first}) & ({b} < {first} + {width})",
            f"(({a} - {b}).abs() < {width})",
            f"({a} // {width} == {b} // {width})",
            f"({b} <= {a}) & ({a} - {b} < {width})",
            f"({b} // {width} <= {a} // {width})",
            f"(({a} - {b}).abs() < {2 * width}) & (({a} - {b}) % 2 == 0)",
            f"({b} - {a} < {size})",
        ]
    )


@family(1.5, rounds=True)
def masked_attention(d, x):
    grid, heads = _grid_and_heads(d, x)
    count = math.prod(grid)
    grid = d.choice([grid, grid, grid, (count,)])
    sees = " & ".join(_window(d, n, math.prod(grid[dim + 1 :])) for dim, n in enumerate(grid))
    if d.random() < 0.15:  # One element is off, so it is mostly no window at all.
        one = f"(i == {d.randrange(count)}) & (j == {d.randrange(count)}) & (i != j)"
        sees = d.choice([f"{sees} | {one}", f"{sees} & ~({one})"])
    how = d.choices(["dense", "added", "flex"], [5, 3, 1])[0]
    return f"masked({x}, {heads}, lambda i, j: {sees}, {how!r})"


@family(1, rounds=True)
def neighbourhood_op(d, x):
    grid, heads = _grid_and_heads(d, x)
    how = d.choice(["natten", "hopper", *["comfy"] * 2 * (len(grid) == 3)])
    dilation = [1 if how == "comfy" else d.randint(1, min(size, 2)) for size in grid]
    kernel = [d.randint(1, min(size // n, 5)) for size, n in zip(grid, dilation, strict=True)]
    stride = [1 if how == "comfy" else d.choice([1, d.randint(1, n)]) for n in kernel]
    settings = kernel, stride, dilation, [d.random() < 0.3 for _ in grid]
    return f"by_library({x}, {heads}, {settings}, {how!r})"


@family(0.5, rounds=True)
def loop_over_tokens(d, x):
    count = math.prod(_grid_and_heads(d, x)[0])
    length = d.randint(-(-count // 4), count)
    return f"in_runs({x}, {length}, {d.weight(x.shape[1], x.shape[1])})"
