"""A generated program, held as the Python that a person would write to reproduce it."""

import linecache
import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.fuzz.local_attention import HELPERS

#: For each dtype: how far rounding may move a program's values, and how far a split may.
BOUNDS = {torch.float64: (1e-11, 1e-8), torch.float32: (1e-5, 5e-4)}
_MOST_ELEMENTS = 40_000


@dataclass(frozen=True)
class Statement:
    code: str
    #: The variable that it defines, if any, and those that it reads.
    defines: str | None = None
    reads: tuple[str, ...] = ()
    #: Whether a last digit of its operands may matter, as in a sum or a comparison.
    rounds: bool = False


@dataclass(frozen=True)
class Program:
    dtype: torch.dtype
    #: Each defines an argument. Some are views of earlier ones.
    arguments: tuple[Statement, ...]
    weights: tuple[Statement, ...]
    body: tuple[Statement, ...]
    returns: tuple[str, ...]
    ranks: int
    options: dict
    #: Whether its weights and arguments need gradients, of a loss on every second result.
    trains: bool = False

    def __str__(self):
        names = "".join(f"{each.defines}, " for each in self.arguments)
        read = {name for each in self.body for name in each.reads}
        lines = [
            f"# {self.dtype}, {self.ranks} ranks, {self.options}, trains={self.trains}",
            *(each.code for each in self.weights if each.defines in read),
            "def arguments():",
            *(f"    {each.code}" for each in self.arguments),
            f"    return {names}",
            f"def function({names}):",
            *(f"    {each.code}" for each in self.body),
            f"    return [{', '.join(self.returns)}]",
        ]
        return "\n".join(lines) + "\n"

    def load(self):
        """Return the function, and what makes fresh arguments for it."""
        scope, source = self._scope(), str(self)
        name = f"<program {hash(source):x}>"
        linecache.cache[name] = len(source), None, source.splitlines(True), name
        exec(compile(source, name, "exec"), scope)
        return scope["function"], scope["arguments"]

    def variables(self, jitter=False):
        """Run eagerly, and return every tensor by name. Gradients are among them."""
        scope = self._scope()
        torch.manual_seed(0)
        for each in (*self.arguments, *self.weights, *self.body):
            with Jitter() if jitter and each.rounds else nullcontext():
                exec(each.code, scope)
            if each.defines and not 0 < scope[each.defines].numel() <= _MOST_ELEMENTS:
                raise ValueError("The tensor is empty or too large.")
        found = {name: x for name, x in scope.items() if isinstance(x, torch.Tensor)}
        if self.trains:  # While it grows, a program may yet return anything.
            results = [found[name] for name in self.returns]
            gradients = gradients_of(results[::2] or found.values(), scope["leaves"])
            found |= {name: x for name, x in gradients.items() if x is not None}
        return found

    def is_sound(self):
        """Whether eager runs it, and rounding alone cannot change its values much.

        Only then is a difference from eager a fault, and one fixed tolerance fits all programs.
        """
        try:
            with warnings.catch_warnings(action="ignore"), torch.set_grad_enabled(self.trains):
                plain, jittered = self.variables(), self.variables(jitter=True)
        except Exception:
            return False
        bound, _ = BOUNDS[self.dtype]
        return set(self.returns) <= plain.keys() and all(
            torch.allclose(jittered[name], x, bound, bound) for name, x in plain.items()
        )

    def _scope(self):
        leaves = {}

        def sloped(seed, *shape):
            """On a slope, so that each rank's part has statistics of its own."""
            x = torch.randn(shape, dtype=self.dtype, generator=torch.Generator().manual_seed(seed))
            return x + torch.linspace(-1, 1, x.numel()).view(shape)

        def noise(seed, *shape):
            leaves["the argument"] = sloped(seed, *shape).requires_grad_(self.trains)
            return leaves["the argument"].clone()  # A leaf may not be written to.

        def weight(seed, *shape):
            fan_in = max(torch.Size(shape[1:]).numel(), 1)
            w = torch.nn.Parameter(sloped(seed, *shape) / fan_in**0.5, self.trains)
            return leaves.setdefault(f"w{seed - 1}", w)

        names = {"noise": noise, "weight": weight, "leaves": leaves, "Clipped": Clipped}
        return {"__name__": __name__, "torch": torch, "F": F, **names, **HELPERS}


def gradients_of(results, leaves):
    """The gradient of each leaf by name, for a loss on ``results``. It may be None."""
    used = [y for y in results if y.requires_grad]
    seeds = [torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape) for y in used]
    found = [None] * len(leaves)
    if used:
        found = torch.autograd.grad(used, list(leaves.values()), seeds, allow_unused=True)
    return {f"the gradient of {name}": x for name, x in zip(leaves, found, strict=True)}


class Clipped(torch.autograd.Function):
    """Its backward is not linear."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.3, 0.3)


class Jitter(TorchDispatchMode):
    """Moves the last digits of each operand, as another order of summing would seem to."""

    def __init__(self):
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not (op.is_view or op._schema.is_mutable):
            args = tree_map_only(torch.Tensor, self._moved, args)
        return op(*args, **kwargs or {})

    def _moved(self, x):
        if not x.is_floating_point():
            return x
        if not x.isfinite().all():  # Which sums of infinities are NaN depends on their order.
            raise ValueError("An operand is not finite.")
        noise = torch.randn(x.shape, dtype=x.dtype, generator=self._generator)
        return x.clone().mul_(1 + 2 * torch.finfo(x.dtype).eps * noise)
