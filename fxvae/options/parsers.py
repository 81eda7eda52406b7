"""The kinds of value that an option may take, each with its validation."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from fxvae.cost.hardware import HARDWARE, Hardware
from fxvae.errors import OptionError
from fxvae.geometry.grid import Grid
from fxvae.support.messages import choices_hint
from fxvae.support.units import parse_bytes

#: Settings of Inductor and of Ascend's compilers that tie a compiled graph to the first weights
#: that it gets, or to their addresses.
_FREEZING = (
    "freezing",
    "freezing_discard_parameters",
    "frozen_parameter",
    "unsafe_skip_npugraph_capture_validation",
)


@dataclass(frozen=True)
class Parser:
    """``convert`` normalises a value, and raises ``TypeError`` or ``ValueError`` for a bad one."""

    convert: Callable[[Any], Any]
    #: What a valid value is, for the error.
    expected: str = ""
    #: For an enumerated option, its values. The first is the default.
    choices: tuple[str, ...] = ()

    def __call__(self, name: str, value: Any) -> Any:
        try:
            return self.convert(value)
        except OptionError:
            raise
        except (TypeError, ValueError):
            hint = f" It must be {self.expected}."
            if self.choices:
                hint = choices_hint(value, self.choices)
            raise OptionError(f"{name}={value!r} is not valid.{hint}") from None


def one_of(*choices: str, or_callable: bool = False) -> Parser:
    def convert(value: Any) -> Any:
        _require(value in choices if isinstance(value, str) else or_callable and callable(value))
        return value

    return Parser(convert, choices=choices)


def table_of(values: Parser) -> Parser:
    return Parser(lambda x: {key: values(key, each) for key, each in _mapping(x).items()}, "a dict")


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


def _devices(value: Any) -> str | tuple[Any, ...] | None:
    if value is None or isinstance(value, str):
        _require(value in (None, "all"))
        return value
    _require(bool(devices := tuple(value)))
    return devices


def _mode(value: Any) -> str:
    if value in (None, "default"):
        return "default"
    from fxvae.support._torch.dynamo import inductor_modes

    if not isinstance(value, str) or value not in inductor_modes():
        raise OptionError(f"mode={value!r} is not valid.{choices_hint(value, inductor_modes())}")
    return value


def _mapping(value: Any) -> dict[str, Any]:
    _require(isinstance(value, Mapping))
    return dict(value)


def _settings(value: Any) -> dict[str, Any]:
    for name, setting in (settings := _mapping(value)).items():
        if isinstance(setting, Mapping):
            _settings(setting)
        elif _is_freezing(name) and setting:
            raise OptionError(
                f"compiler_options cannot turn on {name!r}. Equal layers and frames share one "
                "compiled graph, so all would get the weights of the first. Leave it out."
            )
    return settings


def _is_freezing(name: object) -> bool:
    return str(name).replace("-", "_").rpartition(".")[2] in _FREEZING


def without_freezing(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the settings that ``compiler_options`` refuses, in nested sections too."""
    return {
        name: without_freezing(setting) if isinstance(setting, Mapping) else setting
        for name, setting in settings.items()
        if not _is_freezing(name)
    }


def _switch(value: Any) -> bool:
    _require(isinstance(value, bool))
    return bool(value)


def _dims(value: Any) -> tuple[int, ...]:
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


def _bytes(value: Any) -> int | str | None:
    if value in ("auto", "min", "none"):  # The command line has no None.
        return None if value == "none" else str(value)
    if isinstance(value, str | float):
        value = parse_bytes(str(value))
    return None if value is None else _count(value, 1)


def _hardware(value: Any) -> str | dict[str, float]:
    if isinstance(value, str):
        _require(value in ("auto", *HARDWARE))
        return value
    return _figures(value)


def _figures(value: Any) -> dict[str, float]:
    figures, known = _mapping(value), [figure.name for figure in fields(Hardware)]
    if unknown := [name for name in figures if name not in known]:
        hint = choices_hint(unknown[0], known)
        raise OptionError(f"hardware has no figure {unknown[0]!r}.{hint}")
    return {name: _positive(figures[name]) for name in sorted(figures)}


GRID = Parser(_grid, '"auto", or two positive integers (rows, cols)')
GROUP = Parser(_group, "a ProcessGroup or a DeviceMesh")
DEVICES = Parser(_devices, '"all", or a list such as ["cuda:0", "cuda:1"]')
MODE = Parser(_mode)
SETTINGS = Parser(_settings, "a dict")
SWITCH = Parser(_switch, "True or False")
AUTO_SWITCH = Parser(lambda x: None if x in ("auto", None) else _switch(x), '"auto", True or False')
DIMS = Parser(_dims, "one dim or two different ones, such as (1, 2)")
SECONDS = Parser(_positive, "a positive number of seconds")
BYTES = Parser(_bytes, '"auto", "min", None, a positive number of bytes, or a size such as "8GiB"')
PIXELS = Parser(_count, "a number of latent pixels, 0 or more")
COUNT = Parser(_count, "a whole number, 0 or more")
POSITIVE = Parser(_positive, "a positive number")
POSITIVE_COUNT = Parser(lambda n: _count(n, 1), "a positive integer")
INTEGERS = Parser(_integers, "some integers")
RANKS = Parser(
    lambda n: n if n in (None, "auto") else _count(n, 1), 'None, "auto" or a positive integer'
)
SOME_FIGURES = Parser(_figures, "a dict of positive figures")
FIGURES = Parser(_hardware, '"auto", "cpu", "accelerator", or a dict of positive figures')
