"""Flags that commands share.

Each decorator hands its flags to the command as one object::

    @click.command()
    @model_flags
    @size_flags
    @split_flags
    def plan(model: ModelFlags, size: SizeFlags, split: SplitFlags) -> None: ...
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fxvae.aot.manifest import MANIFEST, WEIGHTS
from fxvae.cli import limits
from fxvae.cli.io import artifacts
from fxvae.cli.models.loading import ModelSource, locate
from fxvae.cli.models.presets import PRESETS
from fxvae.errors import OptionError
from fxvae.options import OPTIONS, Options
from fxvae.options import parsers as takes

if TYPE_CHECKING:
    import torch

Command = Callable[..., None]

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class ModelFlags:
    name: str
    config: str | None
    dtype_name: str

    def locate(self) -> ModelSource:
        exported = None if self.config else artifacts.locate(self.name)
        return exported or locate(self.name, self.config)

    @property
    def files(self) -> list[Path]:
        """The model's own files on this machine, which no output may replace."""
        named = [Path(name).expanduser() for name in (self.name, self.config) if name]
        patterns = "config.json", "model_index.json", "*pytorch_model*", MANIFEST, WEIGHTS
        folders = [folder for path in named for folder in (path, path / "vae")]
        return named + [file for each in folders for name in patterns for file in each.glob(name)]

    @property
    def dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype


@dataclass(frozen=True)
class SizeFlags:
    area: tuple[int, int] | None
    frames: int | None

    def __post_init__(self) -> None:
        limits.check_plan("--size and --frames", *(self.area or (1, 1)), self.frames or 1)

    def check_allocation(self) -> None:
        limits.check_size("--size and --frames", *(self.area or (1, 1)), self.frames or 1)

    def or_default(self) -> tuple[int, int, int | None]:
        """Return width, height and frames, for a command that makes up its own input."""
        return (*(self.area or (512, 512)), self.frames)


@dataclass(frozen=True)
class SplitFlags:
    """The number of ranks if it was given, and those of the backend's options that were."""

    ranks: int | None
    options: dict[str, Any]

    @staticmethod
    def of(ranks: int | None, **flags: Any) -> SplitFlags:
        return SplitFlags(ranks, {name: x for name, x in flags.items() if x is not None})

    def world_size(self, default: int) -> int:
        """Return the number of ranks, having checked that the options suit it."""
        ranks = self.ranks or math.prod(self.options.get("grid", [default]))
        limits.check_ranks(ranks)
        Options.for_ranks(self.options, ranks)
        return ranks


@dataclass(frozen=True)
class RunFlags:
    device: str
    check: bool
    seed: int
    devices: str | tuple[str | int, ...] | None = None


def _bundle(
    keyword: str, make: Any, *options: Callable[..., Any], names: Sequence[str] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that adds ``options``, and passes ``make(**their values)`` as one."""
    names = names or [field.name for field in dataclasses.fields(make)]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def bundled(**values: Any) -> None:
            own = {name: values.pop(name) for name in names}
            command(**values, **{keyword: make(**own)})

        for option in reversed(options):
            option(bundled)
        return bundled

    return decorate


def pair(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*[x×,*]\s*(\d+)\s*", text, re.IGNORECASE)
    if not found or not (int(found[1]) and int(found[2])):
        raise OptionError(f"{text!r} is not two positive whole numbers with an x between them.")
    return int(found[1]), int(found[2])


def literal(text: str) -> Any:
    """Parse a number, a truth value or JSON. Return any other text as it is."""
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except ValueError:
        return text


def _grid(text: str) -> tuple[int, int] | None:
    return None if text == "auto" else pair(text)


def _devices(text: str) -> str | tuple[str | int, ...]:
    """Parse ``all``, or names and indices of devices with commas between them."""
    if not (names := text.replace(",", " ").split()):
        raise OptionError("It names no device.")
    return "all" if names == ["all"] else tuple(int(x) if x.isdecimal() else x for x in names)


def _dims(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"-?\d+(,\s*-?\d+)?", text):
        raise OptionError(f"{text!r} is not one or two dims, such as -2 or -2,-1.")
    return tuple(map(int, text.split(",")))


def _dtype(text: str) -> str:
    name = _DTYPES.get(text.lower(), text.lower())
    if name not in _DTYPES.values():
        raise OptionError(f"{text!r} is not one of {', '.join(_DTYPES.values())}.")
    return name


def _settings(_: object, __: object, pairs: tuple[str, ...]) -> dict[str, Any] | None:
    settings = {}
    for setting in pairs:
        key, equals, text = setting.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"{setting!r} is not KEY=VALUE.")
        settings[key] = literal(text)
    return settings or None


def _hardware(*args: Any) -> str | dict[str, Any] | None:
    *_, given = args
    return given[0] if len(given) == 1 and "=" not in given[0] else _settings(*args)


#: How each kind of value is written on a command line. ``Options`` validates what this gives.
_SPELLINGS: dict[takes.Parser, dict[str, Any]] = {
    takes.GRID: {"type": _grid, "metavar": "ROWSxCOLS"},
    takes.SETTINGS: {"multiple": True, "callback": _settings, "metavar": "KEY=VALUE"},
    takes.DIMS: {"type": _dims, "metavar": "DIM[,DIM]"},
    takes.SECONDS: {"type": float, "metavar": "SECONDS"},
    takes.BYTES: {"metavar": "SIZE"},
    takes.PIXELS: {"type": int, "metavar": "N"},
    takes.RANKS: {"type": lambda text: text if text == "auto" else int(text), "metavar": "N|auto"},
    takes.FIGURES: {"multiple": True, "callback": _hardware, "metavar": "KIND|FIGURE=VALUE"},
}
_OPTIONS_WITH_FLAGS = [name for name, option in OPTIONS.items() if option.help]


def _option_flag(name: str) -> Callable[..., Any]:
    """Return the flag for an option of the backend."""
    (parser, help, _), flag = OPTIONS[name], name.replace("_", "-")
    if parser in (takes.SWITCH, takes.AUTO_SWITCH):
        return click.option(f"--{flag}/--no-{flag}", default=None, help=help)
    if parser is takes.SETTINGS:  # The flag gives one setting each time.
        flag = flag.removesuffix("s")
    choices = (each for each in parser.choices if each != "leader")  # All ranks run a command.
    spelling = _SPELLINGS.get(parser) or {"metavar": f"[{'|'.join(choices)}]"}
    return click.option(f"--{flag}", name, help=help, **spelling)


def device_flag(
    help: str = "Auto takes the accelerators if there is one for each rank, and else the CPU.",
    default: str = "auto",
) -> Callable[[Command], Command]:
    kinds = click.Choice(["auto", "cpu", "cuda", "npu"])
    return click.option("--device", type=kinds, default=default, help=help)


def output_flag(metavar: str, help: str) -> Callable[[Command], Command]:
    path = click.Path(path_type=Path)
    return click.option("--output", "-o", type=path, required=True, metavar=metavar, help=help)


def json_flag(help: str) -> Callable[[Command], Command]:
    path = click.Path(path_type=Path)
    return click.option("--json", "json_path", type=path, metavar="FILE", help=help)


model_flags = _bundle(
    "model",
    ModelFlags,
    click.option(
        "--model",
        "-m",
        "name",
        required=True,
        metavar="MODEL",
        help="A Hub id, a folder, a checkpoint file, an exported artifact, or a preset with "
        f"random weights: {', '.join(PRESETS)}.",
    ),
    click.option(
        "--config",
        metavar="MODEL",
        help="For a checkpoint file: the preset, config.json, folder or Hub id that describes it.",
    ),
    click.option(
        "--dtype",
        "dtype_name",
        type=_dtype,
        default="float32",
        metavar="[float32|bfloat16|float16]",
        help="Of weights and activations.",
    ),
)

size_flags = _bundle(
    "size",
    SizeFlags,
    click.option(
        "--size",
        "area",
        type=pair,
        metavar="WIDTHxHEIGHT",
        help="In pixels. Default: that of the input, or else 512x512.",
    ),
    click.option(
        "--frames",
        type=click.IntRange(min=1),
        metavar="N",
        help="In video frames. Default: those of the input, or else the fewest possible.",
    ),
)

split_flags = _bundle(
    "split",
    SplitFlags.of,
    click.option(
        "--ranks",
        "-n",
        type=click.IntRange(min=1),
        metavar="N",
        help="How many ranks share the work.",
    ),
    *map(_option_flag, _OPTIONS_WITH_FLAGS),
    names=["ranks", *_OPTIONS_WITH_FLAGS],
)

_DEVICES = click.option(
    "--devices",
    type=_devices,
    metavar="all|DEVICE,...",
    help="In place of --ranks and --device: all accelerators, or such as cuda:2,cuda:3.",
)
_SEED = click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    metavar="N",
    help="Of a made-up input, and of any noise that the model draws.",
)

run_flags = _bundle(
    "run",
    RunFlags,
    device_flag(),
    _DEVICES,
    click.option(
        "--check", is_flag=True, help="Also run one device, and print the error and both times."
    ),
    _SEED,
)

#: For a command that always checks.
checked_run_flags = _bundle(
    "run",
    functools.partial(RunFlags, check=True),
    device_flag(),
    _DEVICES,
    _SEED,
    names=["device", "devices", "seed"],
)
