"""What tuning has decided where the options say ``"auto"``. No user passes this record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fxvae.geometry.grid import Grid
from fxvae.options import parsers as takes

#: The compilers of an NPU, between which tuning may choose.
NPU_COMPILERS = ("ascend_ge", "ascend_aclgraph")

_PARSERS = {
    "grid": takes.GRID,
    "hide_exchanges": takes.SWITCH,
    "strided_conv": takes.one_of("channel_split", "halo"),
    "passes": takes.POSITIVE_COUNT,
    "device_graphs": takes.SWITCH,
    "compiler": takes.one_of(*NPU_COMPILERS),
    "forms": takes.table_of(takes.INTEGERS),
    "figures": takes.SOME_FIGURES,
    "rates": takes.table_of(takes.POSITIVE),
    "correction": takes.POSITIVE,
}


@dataclass(frozen=True)
class Choices:
    """The measured decisions for one program. What is None or missing is left to the cost model.

    A field with the name of an option counts only while that option is ``"auto"``.
    """

    grid: Grid | None = None
    hide_exchanges: bool | None = None
    strided_conv: str | None = None
    #: How many passes of a replayed clip's loop run as one chunk.
    passes: int | None = None
    device_graphs: bool | None = None
    compiler: str | None = None
    #: The Winograd form of each kind of convolution, by ``Forms.kind``. Tiles of 1 mean direct.
    forms: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    #: Fields of ``Hardware``, in place of the assumed ones.
    figures: Mapping[str, float] = field(default_factory=dict)
    #: Only predictions of time read these two. The first has a convolution's multiply-adds in a
    #: second, counted as if it were direct, by ``Forms.name``.
    rates: Mapping[str, float] = field(default_factory=dict)
    #: The measured time of a whole call, over what figures and rates predict for it.
    correction: float = 1.0

    @property
    def timings(self) -> Choices:
        """The fields that decide nothing."""
        return Choices(rates=self.rates, correction=self.correction)

    @staticmethod
    def parse(plain: Mapping[str, Any]) -> Choices:
        """Undo :meth:`plain`. Raise ``ValueError`` or ``KeyError`` for anything else."""
        return Choices(**Choices.parse_fields(plain))

    @staticmethod
    def parse_fields(plain: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _PARSERS[name](name, x) for name, x in plain.items()}

    def plain(self) -> dict[str, Any]:
        """Return the fields that are set, in a form that JSON can hold."""
        return {name: x for name, x in vars(self).items() if x is not None}
