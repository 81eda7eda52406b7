"""From a seed to a program of 3 to 15 ops, its arguments, its ranks and its options."""

import random
import re
from dataclasses import replace

import torch

from tests.fuzz.ops import FAMILIES
from tests.fuzz.programs import Program, Statement

_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 8, 9, 11, 12, 13, 16, 17)
#: Each is set, one time in four, to one of these.
_OPTIONS = {
    "strided_conv": ["halo"],
    "optimize": [False],
    "exchange": ["all_gather"],
    "hide_exchanges": [True, False],
    "hardware": ["accelerator"],
    "convolution": ["winograd"],
    "memory_limit": ["min", "min", 4_000, 16_000, 64_000],
}
#: The same, one time in 24.
_RARE_OPTIONS = {
    "split_dims": [(-1,), (-2,), (1, 2), (-1, -2)],
    "max_ranks": [1, 2, "auto"],
    "tiles": ["share", "cut"],
    "on_unsupported": ["error"],
    "output": ["first"],
}
_FOR_INFERENCE = ("memory_limit", "output")


class Variable(str):
    """A name that knows the shape and dtype of its tensor."""

    def __new__(cls, name, tensor):
        self = super().__new__(cls, name)
        self.shape, self.ndim, self.dtype = tensor.shape, tensor.ndim, tensor.dtype
        return self


class Dice(random.Random):
    """The choices that ops make."""

    def __init__(self, seed):
        super().__init__(seed)
        self.variables, self.weights = [], []

    def flip(self):
        return self.random() < 0.5

    def dim(self, x):
        """Mostly one of the last two, which are the ones that are split."""
        return self.choice([*range(x.ndim), x.ndim - 1, x.ndim - 2])

    def operand(self):
        """Mostly a recent one, so that ops form chains."""
        usable = [x for x in self.variables if 2 <= x.ndim <= 5]
        return self.choice(usable[-2:] if self.random() < 0.6 else usable)

    def other(self, x):
        return self.choice([y for y in self.variables if y.shape == x.shape])

    def sliced(self, x, dim, like=None):
        size = (like or x).shape[dim]
        start = self.randint(0, size // 2)
        stop, step = self.randint(max(start + 1, size // 2), size), self.choice([1, 1, 1, 2, 3])
        return f"{x}[{':, ' * dim}{start}:{stop}:{step}]"

    def weight(self, *shape):
        name = f"w{len(self.weights)}"
        self.weights.append(Statement(f"{name} = weight{len(self.weights) + 1, *shape}", name))
        return name


def generate(seed, compiler="eager", state="whole", favoured=(), longest=15):
    """With sharded ``state``, a graph break follows many statements, and no program trains.

    Every second statement is of one of the ``favoured`` families, if there are any.
    """
    d = Dice(seed)
    ranks = d.choice([1, 2, 2, 3, 3, 4, 4, 5, 6, 7])
    frames = [d.randint(1, 4)] if d.random() < 0.25 else []
    shape = d.choice([1, 1, 2]), d.choice([1, 2, 3, 4, 4]), *frames, *d.choices(_SIZES, k=2)
    code = f"x0 = noise{0, *shape}"
    if d.random() < 0.2:
        code += ".movedim(1, -1).contiguous().movedim(-1, 1)"
    dtype = torch.float32 if d.random() < 0.2 else torch.float64
    options = {"compiler": compiler, **_options(d, ranks)}
    if trains := state == "whole" and d.random() < 0.35:
        options = {name: options[name] for name in options if name not in _FOR_INFERENCE}
    program = Program(dtype, (Statement(code, "x0"),), (), (), (), ranks, options, trains)
    families = [name for name, family in FAMILIES.items() if trains or not family.needs_gradients]

    for _ in range(d.choice([0, 0, 1, 2])):
        program = _extended(d, program, "arguments", d.choices(["view", "unusual_view"], [4, 1]))
    if len(program.arguments) > 2 and d.flip():  # Then no argument need contain the others.
        first, *views = program.arguments
        hidden = Statement(f"{first.code}; {views[0].code}", views[0].defines)
        program = replace(program, arguments=(hidden, *views[1:]))
    for place in range(d.randint(3, longest)):
        program = _extended(d, program, "body", families if place % 2 else favoured or families)
    names = [each.defines for each in (*program.arguments, *program.body) if each.defines]
    if state == "sharded":
        program, options["state"] = _with_breaks(Dice(seed), program), state
    if any("graph_break" in each.code for each in program.body):
        options.pop("output", None)  # It would be refused.
    returns = {names[-1], *d.choices(names, k=d.randint(0, 3))}
    program = replace(program, returns=tuple(sorted(returns, reverse=True)), options=options)
    return replace(program, trains=trains and program.is_sound())


def _with_breaks(d, program):
    break_ = Statement("torch._dynamo.graph_break()")
    body = [each for statement in program.body for each in (statement, break_)[: d.randint(1, 2)]]
    return replace(program, body=tuple(body))


def _options(d, ranks):
    options = {}
    for table, chance in ((_OPTIONS, 1 / 4), (_RARE_OPTIONS, 1 / 24)):
        options |= {name: d.choice(values) for name, values in table.items() if d.random() < chance}
    if d.flip() and not options.keys() & {"split_dims", "max_ranks"}:
        rows = d.choice([rows for rows in range(1, ranks + 1) if ranks % rows == 0])
        options["grid"] = rows, ranks // rows
    return options


def _extended(d, program, part, families):
    """``program`` with one more statement among its arguments or in its body."""
    tensors = program.variables()
    names = [each.defines for each in (*program.arguments, *program.body) if each.defines]
    d.variables = [Variable(name, tensors[name]) for name in names]
    for _ in range(1000):
        (kind,) = d.choices(families, [FAMILIES[each].frequency for each in families])
        family = FAMILIES[kind]
        d.weights = list(program.weights)
        try:
            code = family.draw(d, d.operand())
        except (KeyError, IndexError, ValueError):  # The op does not fit the operand.
            continue
        name = f"{'x' if part == 'arguments' else 't'}{len(names) + 1}"
        reads = tuple(dict.fromkeys(re.findall(r"\b[xtw]\d+\b", code or "")))
        if family.is_expression:
            statement = Statement(f"{name} = {code}", name, reads, family.rounds)
        else:
            statement = Statement(code, None, reads, family.rounds)
        longer = replace(
            program, weights=tuple(d.weights), **{part: (*getattr(program, part), statement)}
        )
        if code and longer.is_sound():
            return longer
    return program
