"""The options of every entry point, and their validation."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from fxvae.cost.hardware import HARDWARE, Hardware
from fxvae.errors import OptionError
from fxvae.geometry.grid import Grid
from fxvae.support.messages import choices_hint
from fxvae.support.units import parse_bytes

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup

#: The values of each enumerated option, the default first.
CHOICES: Mapping[str, tuple[str, ...]] = {
    "compiler": ("auto", "eager", "inductor", "ascend_ge", "ascend_aclgraph"),
    "strided_conv": ("channel_split", "halo"),
    "on_unsupported": ("gather", "error"),
    "exchange": ("all_to_all", "all_gather"),
    "output": ("all", "first", "local"),
    "inputs": ("check", "broadcast", "trust"),
    "strategy": ("exact", "overlap"),
    "tiles": ("auto", "share", "cut"),
}


@dataclass(frozen=True)
class Options:
    """Validated options. docs/usage.md says what each means."""

    #: None stands for ``"auto"``.
    grid: Grid | None = None
    group: ProcessGroup | DeviceMesh | None = None
    compiler: str | Callable[..., Any] = "auto"
    compiler_options: Mapping[str, Any] = field(default_factory=dict)
    strided_conv: str = "channel_split"
    optimize: bool = True
    on_unsupported: str = "gather"
    exchange: str = "all_to_all"
    split_dims: tuple[int, ...] = (-2, -1)
    output: str = "all"
    inputs: str = "check"
    timeout: float = 600.0
    #: In bytes.
    memory_limit: int | None = None
    strategy: str = "exact"
    margin: int = 8
    tiles: str = "auto"
    max_ranks: int | Literal["auto"] | None = None
    #: None stands for ``"auto"``.
    hide_exchanges: bool | None = None
    #: The name of a kind, or figures that replace those of the device's kind.
    hardware: str | Mapping[str, float] = "auto"

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> Options:
        """Validate what a user passed."""
        given = given or {}
        known = [option.name for option in fields(Options)]
        for name in given:
            if name not in known:
                raise OptionError(f"Unknown option {name!r}.{choices_hint(name, known)}")
        return Options(**{name: _parse(name, value) for name, value in given.items()})

    @staticmethod
    def for_ranks(given: Mapping[str, Any], world_size: int) -> Options:
        """Validate what a user passed, also against the number of ranks."""
        options = Options.parse(given)
        options.check_grid(world_size)
        return options

    def hardware_for(self, device_type: str) -> Hardware:
        usual = HARDWARE["cpu" if device_type == "cpu" else "accelerator"]
        if isinstance(self.hardware, str):
            return HARDWARE.get(self.hardware, usual)
        return replace(usual, **self.hardware)

    def working_ranks(self, world_size: int) -> int:
        """How many may compute. With ``max_ranks="auto"``, a plan may still take fewer."""
        return min(self.max_ranks, world_size) if isinstance(self.max_ranks, int) else world_size

    def check_grid(self, world_size: int) -> None:
        """Raise unless the options fit this many ranks."""
        if type(world_size) is not int or world_size < 1:
            raise OptionError(f"world_size must be a positive integer, not {world_size!r}.")
        if self.grid and self.grid.size != world_size:
            fitting = ", ".join(f"({rows}, {cols})" for rows, cols in Grid.every(world_size))
            raise OptionError(
                f"grid={tuple(self.grid)} needs {self.grid.size} ranks, but the group has "
                f'{world_size}. Use "auto" or one of {fitting}.'
            )
        if self.grid and self.working_ranks(world_size) % self.grid.cols:
            raise OptionError(
                f"max_ranks={self.max_ranks} is no whole number of rows of grid={tuple(self.grid)}."
            )
        if self.grid and len(self.split_dims) == 1 and min(self.grid) > 1:
            raise OptionError(
                f"grid={tuple(self.grid)} cuts two dims, but split_dims={self.split_dims} names "
                f"one. Use grid=({world_size}, 1)."
            )


def _parse(name: str, value: Any) -> Any:
    if name == "compiler" and callable(value):
        return value
    if name in CHOICES:
        if not isinstance(value, str) or value not in CHOICES[name]:
            raise OptionError(f"{name}={value!r} is not valid.{choices_hint(value, CHOICES[name])}")
        return value
    parser, expected = _PARSERS[name]
    try:
        return parser(value)
    except OptionError:
        raise
    except (TypeError, ValueError):
        raise OptionError(f"{name}={value!r} is not valid. It must be {expected}.") from None


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError


def _integers(value: Any) -> tuple[int, ...]:
    _require(not isinstance(value, set | Mapping) and not any(isinstance(n, bool) for n in value))
    return tuple(map(operator.index, value))


def _grid(value: Any) -> Grid | None:
    if isinstance(value, str) and value == "auto":
        return None
    grid = Grid(*_integers(value))
    _require(min(grid) > 0)
    return grid


def _group(value: Any) -> Any:
    import torch.distributed as dist  # The command line reads this module before it needs torch.

    if isinstance(value, int) and value == dist.GroupMember.NON_GROUP_MEMBER:
        raise OptionError("This rank is not a member of the group option. Only members may call.")
    _require(value is None or isinstance(value, dist.ProcessGroup | dist.DeviceMesh))
    return value


def _mapping(value: Any) -> dict[str, Any]:
    _require(isinstance(value, Mapping))
    return dict(value)


def _flag(value: Any) -> bool:
    _require(isinstance(value, bool))
    return bool(value)


def _split_dims(value: Any) -> tuple[int, ...]:
    dims = _integers(value)
    _require(len(set(dims)) == len(dims) and len(dims) in (1, 2))
    return dims


def _positive(value: Any) -> float:
    _require(not isinstance(value, bool) and 0 < value < math.inf)
    return float(value)


def _count(value: Any, least: int = 0) -> int:
    (count,) = _integers([value])
    _require(count >= least)
    return count


def _bytes(value: Any) -> int | None:
    if isinstance(value, str | float):
        value = parse_bytes(str(value))
    return None if value is None else _count(value, 1)


def _hardware(value: Any) -> str | dict[str, float]:
    if isinstance(value, str):
        _require(value in ("auto", *HARDWARE))
        return value
    figures = _mapping(value)
    for name in figures.keys() - set(_FIGURES):
        raise OptionError(f"hardware has no figure {name!r}.{choices_hint(name, _FIGURES)}")
    return {name: _positive(figures[name]) for name in sorted(figures)}


_FIGURES = [figure.name for figure in fields(Hardware)]

_PARSERS: Mapping[str, tuple[Callable[[Any], Any], str]] = {
    "grid": (_grid, '"auto", or two positive integers (rows, cols)'),
    "group": (_group, "a ProcessGroup or a DeviceMesh"),
    "compiler_options": (_mapping, "a dict"),
    "optimize": (_flag, "True or False"),
    "split_dims": (_split_dims, "one dim or two different ones, such as (1, 2)"),
    "timeout": (_positive, "a positive number of seconds"),
    "memory_limit": (_bytes, 'None, a positive number of bytes, or a size such as "8GiB"'),
    "margin": (_count, "a number of latent pixels, 0 or more"),
    "max_ranks": (
        lambda n: n if n in (None, "auto") else _count(n, 1),
        'None, "auto" or a positive integer',
    ),
    "hide_exchanges": (
        lambda x: None if x in ("auto", None) else _flag(x),
        '"auto", True or False',
    ),
    "hardware": (_hardware, '"auto", "cpu", "accelerator", or a dict of positive figures'),
}
