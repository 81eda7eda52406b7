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
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fxvae.cli.io import artifacts
from fxvae.errors import OptionError
from fxvae.models.loading import ModelSource, locate
from fxvae.models.presets import PRESETS
from fxvae.options import CHOICES, Options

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
    def dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype


@dataclass(frozen=True)
class SizeFlags:
    area: tuple[int, int] | None
    frames: int | None

    def or_default(self) -> tuple[int, int, int | None]:
        """Return width, height and frames, for a command that makes up its own input."""
        return (*(self.area or (512, 512)), self.frames)


@dataclass(frozen=True)
class SplitFlags:
    """The number of ranks, and one field per option of the backend; ``None`` where not given."""

    ranks: int | None
    grid: tuple[int, int] | None
    compiler: str | None
    compiler_options: dict[str, Any] | None
    strided_conv: str | None
    optimize: bool | None
    on_unsupported: str | None
    exchange: str | None
    split_dims: tuple[int, ...] | None
    inputs: str | None
    timeout: float | None
    memory_limit: str | None
    strategy: str | None
    margin: int | None
    tiles: str | None
    max_ranks: int | str | None
    hide_exchanges: bool | None
    hardware: str | dict[str, Any] | None

    @property
    def options(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        given.pop("ranks", None)
        return given

    def world_size(self, default: int) -> int:
        """Return the number of ranks, having checked that the options suit it."""
        ranks = self.ranks or (math.prod(self.grid) if self.grid else default)
        Options.for_ranks(self.options, ranks)
        return ranks


@dataclass(frozen=True)
class RunFlags:
    device: str
    check: bool
    seed: int


def _bundle(keyword: str, cls: Any, *options: Callable[..., Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def bundled(**values: Any) -> None:
            own = {field.name: values.pop(field.name) for field in dataclasses.fields(cls)}
            command(**values, **{keyword: cls(**own)})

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
    """The number, truth value or JSON that ``text`` spells, or else ``text`` itself."""
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except ValueError:
        return text


def _grid(text: str) -> tuple[int, int] | None:
    return None if text == "auto" else pair(text)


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


def _choice(option: str, help: str) -> Callable[..., Any]:
    """A flag for an enumerated option. ``Options`` checks the value, and offers the nearest."""
    flag = "--" + option.replace("_", "-")
    return click.option(flag, metavar=f"[{'|'.join(CHOICES[option])}]", help=help)


def device_flag(
    help: str = "Auto takes the accelerators if there is one for each rank, and else the CPU.",
    default: str = "auto",
) -> Callable[[Command], Command]:
    kinds = click.Choice(["auto", "cpu", "cuda", "npu"])
    return click.option("--device", type=kinds, default=default, help=help)


def output_flag(metavar: str, help: str) -> Callable[[Command], Command]:
    path = click.Path(path_type=Path)
    return click.option("--output", "-o", type=path, required=True, metavar=metavar, help=help)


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
    SplitFlags,
    click.option(
        "--ranks",
        "-n",
        type=click.IntRange(min=1),
        metavar="N",
        help="How many ranks share the work.",
    ),
    click.option(
        "--grid", type=_grid, metavar="ROWSxCOLS", help="How the ranks tile. Default: auto."
    ),
    _choice("compiler", "What runs each rank's graph."),
    click.option(
        "--compiler-option",
        "compiler_options",
        multiple=True,
        callback=_settings,
        metavar="KEY=VALUE",
        help="Passed on to that compiler. Repeat it for more.",
    ),
    _choice("strided_conv", "How a strided convolution is split."),
    click.option("--optimize/--no-optimize", default=None, help="Algebraic rewrites. Default: on."),
    _choice("on_unsupported", "What to do about an op that has no rule."),
    _choice("exchange", "The collective that moves halos."),
    click.option(
        "--split-dims", type=_dims, metavar="DIM[,DIM]", help="The dims to cut. Default: -2,-1."
    ),
    _choice("inputs", "What to do about ranks whose inputs differ."),
    click.option(
        "--timeout", type=float, metavar="SECONDS", help="The longest wait for another rank."
    ),
    click.option("--memory-limit", metavar="SIZE", help="Of each rank's activations, as in 8GiB."),
    _choice("strategy", "Overlap is approximate, and needs no exchange per layer."),
    click.option(
        "--margin", type=int, metavar="N", help="For overlap, in latent pixels. Default: 8."
    ),
    _choice("tiles", "What to do with the tiles of a model that tiles by itself."),
    click.option(
        "--max-ranks",
        type=lambda text: text if text == "auto" else int(text),
        metavar="N|auto",
        help="Only the first N ranks compute; with auto, as many as are predicted to be fastest.",
    ),
    click.option(
        "--hide-exchanges/--no-hide-exchanges",
        default=None,
        help="Compute while halos travel. Default: where that is predicted to pay.",
    ),
    click.option(
        "--hardware",
        multiple=True,
        callback=_hardware,
        metavar="KIND|FIGURE=VALUE",
        help="What predictions assume: cpu, accelerator, or figures such as latency=2e-4.",
    ),
)

run_flags = _bundle(
    "run",
    RunFlags,
    device_flag(),
    click.option(
        "--check", is_flag=True, help="Also run one device, and print the error and both times."
    ),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**32 - 1),
        default=0,
        metavar="N",
        help="Of a made-up input, and of any noise that the model draws.",
    ),
)
