"""What the user asked for: the options of every entry point.

Each is declared once, as a field of :class:`Options`. Its validation, its flag on the command line
and the check that all ranks agree on it follow from that declaration. ``choices`` has what tuning
has decided where they say ``"auto"``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from fxvae.cost.hardware import HARDWARE, Hardware
from fxvae.errors import OptionError
from fxvae.geometry.grid import Grid
from fxvae.options import parsers as takes
from fxvae.options.choices import Choices
from fxvae.support.messages import choices_hint

if TYPE_CHECKING:
    from torch.distributed import DeviceMesh, ProcessGroup

    from fxvae.support.group_info import GroupSource


class Declaration(NamedTuple):
    parser: takes.Parser
    #: The help of its flag. An option without help has no flag.
    help: str
    #: Whether each rank may choose it for itself. All other options must be equal on all ranks.
    is_per_rank: bool


def _option(default: Any, parser: takes.Parser, help: str = "", per_rank: bool = False) -> Any:
    metadata = {"declaration": Declaration(parser, help, per_rank)}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def _choice(*choices: str, help: str = "") -> Any:
    return _option(choices[0], takes.one_of(*choices), help)


_COMPILER = takes.one_of(
    "auto", "eager", "inductor", "ascend_ge", "ascend_aclgraph", or_callable=True
)


@dataclass(frozen=True)
class Options:
    """Validated options, in which ``"auto"`` may be None. docs/reference.md explains each."""

    grid: Grid | None = _option(None, takes.GRID, "How the ranks are arranged. Default: auto.")
    group: ProcessGroup | DeviceMesh | GroupSource | None = _option(
        None, takes.GROUP, per_rank=True
    )
    devices: str | tuple[Any, ...] | None = _option(None, takes.DEVICES, per_rank=True)
    compiler: str | Callable[..., Any] = _option(
        "auto", _COMPILER, "What runs each rank's graph.", per_rank=True
    )
    compiler_options: Mapping[str, Any] = _option(
        dict, takes.SETTINGS, "Passed on to that compiler. Repeat it for more.", per_rank=True
    )
    mode: str = _option("default", takes.MODE, per_rank=True)
    strided_conv: str = _choice(
        "auto", "channel_split", "halo", help="How a strided convolution is split."
    )
    optimize: bool = _option(True, takes.SWITCH, "Algebraic rewrites. Default: on.")
    on_unsupported: str = _choice("gather", "error", help="What to do about an op with no rule.")
    exchange: str = _choice("all_to_all", "all_gather", help="The collective that moves halos.")
    split_dims: tuple[int, ...] = _option((-2, -1), takes.DIMS, "Dims to shard. Default: -2,-1.")
    output: str = _choice("all", "first", "local")
    inputs: str = _choice(
        "check", "broadcast", "trust", "leader", help="What to do if ranks' inputs differ."
    )
    timeout: float = _option(600.0, takes.SECONDS, "The longest wait for a rank.", per_rank=True)
    memory_limit: int | Literal["auto", "min"] | None = _option(
        "auto",
        takes.BYTES,
        "Of each rank's activations, as in 8GiB, or min. Default: what is free.",
    )
    strategy: str = _choice("exact", "overlap", help="Overlap is approximate, and sends no halos.")
    margin: int = _option(8, takes.PIXELS, "For overlap, in latent pixels. Default: 8.")
    tiles: str = _choice("auto", "share", "cut", help="What to do with a model's own tiles.")
    max_ranks: int | Literal["auto"] | None = _option(
        None, takes.RANKS, "Only the first N ranks compute. Auto takes the N predicted fastest."
    )
    hide_exchanges: bool | None = _option(
        None, takes.AUTO_SWITCH, "Compute while halos travel. Default: where predicted to pay."
    )
    hardware: str | Mapping[str, float] = _option(
        "auto", takes.FIGURES, "What predictions assume: cpu, accelerator, or such as latency=2e-4."
    )
    shapes: str = _choice("generic", "static", help="Whether Inductor's kernels serve every size.")
    weight_cache: str = _choice(
        "checked", "frozen", "off", help="Whether folded weights are kept between calls."
    )
    convolution: str = _choice(
        "auto", "direct", "winograd", help="Auto takes Winograd where it was measured to be faster."
    )
    device_graphs: bool | None = _option(
        None, takes.AUTO_SWITCH, "Replay CUDA or ACL graphs. Default: where the host is too slow."
    )
    state: str = _choice("whole", "sharded", help="How tensors cross a graph break, or a call.")
    #: No option. It joins them once there is a program to plan.
    choices: Choices = field(default_factory=Choices)

    @staticmethod
    def parse(given: Mapping[str, Any] | None, controllers: Collection[str] = ()) -> Options:
        """Validate what a user passed.

        ``controllers`` names the ways to call alone that apply: ``"devices"`` and ``"leader"``.
        """
        given = given or {}
        for name in given:
            if name not in OPTIONS:
                raise OptionError(f"Unknown option {name!r}.{choices_hint(name, OPTIONS)}")
        options = Options(**{name: OPTIONS[name].parser(name, x) for name, x in given.items()})
        if options.devices and "devices" not in controllers:
            raise OptionError("devices is an option of parallelize and of torch.compile alone.")
        if options.inputs == "leader" and "leader" not in controllers:
            raise OptionError(
                'inputs="leader" needs fxvae.parallelize(vae, inputs="leader"), whose handle the '
                'other ranks serve. Here all ranks call: "broadcast" gives each the same input.'
            )
        if options.devices and (options.group or given.get("inputs", "leader") != "leader"):
            raise OptionError(
                "With devices, fxvae starts ranks of its own, and this process leads them. Leave "
                "out the options inputs and group."
            )
        if options.has_controller and options.output == "local":
            raise OptionError('With a leader, output="local" would lose the shards of the others.')
        return options

    @staticmethod
    def for_ranks(given: Mapping[str, Any], world_size: int) -> Options:
        """Validate what a user passed, also against the number of ranks."""
        options = Options.parse(given)
        options.check_grid(world_size)
        return options

    @property
    def has_controller(self) -> bool:
        """Whether one process is to call alone."""
        return bool(self.devices) or self.inputs == "leader"

    @property
    def byte_limit(self) -> int | None:
        """The limit that a plan must meet. Auto has none, until a call needs one.

        Under "min" it is one byte, which leaves room for nothing that a call can do without.
        """
        if self.memory_limit == "min":
            return 1
        return None if self.memory_limit == "auto" else self.memory_limit

    @property
    def wants_device_graphs(self) -> bool | None:
        """The option ``device_graphs``, or else what ``mode`` says of CUDA graphs."""
        if self.device_graphs is not None or self.mode == "default":
            return self.device_graphs
        if self.mode.endswith("no-cudagraphs"):
            return False
        # The command line reads options before it imports torch.
        from fxvae.support._torch.dynamo import CUDA_GRAPHS, inductor_modes

        return inductor_modes()[self.mode].get(CUDA_GRAPHS) or None

    @property
    def grid_shows(self) -> bool:
        """Whether the result depends on the grid, by more than rounding."""
        return self.output == "local" or self.strategy == "overlap"

    @property
    def gives_memory(self) -> bool:
        """Whether the option ``hardware`` says how much memory the chunks of a clip go by."""
        figures = self.hardware
        return "memory_bytes" in figures if isinstance(figures, Mapping) else figures == "cpu"

    def plain(self, *names: str) -> dict[str, Any]:
        """Return some options as :meth:`parse` takes them. By default, those that ranks share."""
        values = vars(self) | {"grid": self.grid or "auto"}
        shared = (name for name, option in OPTIONS.items() if not option.is_per_rank)
        return {name: values[name] for name in names or shared}

    def op_by_op(self) -> Options:
        """Return the options for a graph that the compiler is not to get."""
        return replace(self, compiler="eager", compiler_options={})

    def hardware_for(self, device_type: str) -> Hardware:
        """Return the figures that predictions assume for a type of device."""
        usual = HARDWARE["cpu" if device_type == "cpu" else "accelerator"]
        if isinstance(self.hardware, str):
            return HARDWARE.get(self.hardware) or replace(usual, **self.choices.figures)
        return replace(usual, **{**self.choices.figures, **self.hardware})

    def for_partitioning(self, world_size: int) -> Options:
        """Return these options with the measured choice in place of each "auto" that has one."""
        chosen, grid = self.choices, self.grid
        if not grid and chosen.grid and self.allows(chosen.grid, world_size):
            grid = chosen.grid
        hides = chosen.hide_exchanges if self.hide_exchanges is None else self.hide_exchanges
        strided = chosen.strided_conv if self.strided_conv == "auto" else self.strided_conv
        return replace(self, grid=grid, hide_exchanges=hides, strided_conv=strided or "auto")

    def allows(self, grid: Grid, world_size: int) -> bool:
        """Whether the other options would fit a grid."""
        try:
            replace(self, grid=grid).check_grid(world_size)
        except OptionError:
            return False
        return True

    def working_ranks(self, world_size: int) -> int:
        """Return how many ranks may compute. With ``max_ranks="auto"``, a plan may take fewer."""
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


OPTIONS: Mapping[str, Declaration] = {
    each.name: each.metadata["declaration"] for each in fields(Options) if each.metadata
}
#: The options that a worker has for itself, where all others come with each program.
WORKER_OPTIONS = ("compiler", "compiler_options", "mode", "timeout")
