"""Selects which two listings to compare, and which nodes to show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fxvae.debug.listings import PER_RANK, STAGES
from fxvae.debug.nodes import REWRITES, Node
from fxvae.errors import OptionError
from fxvae.support.messages import choices_hint


class Side(NamedTuple):
    """One side of the diff: a stage of the pipeline, on one rank and under one set of options."""

    #: 0 for the options that were passed, 1 for those changed by ``against``.
    variant: int
    stage: str
    rank: int

    def __str__(self) -> str:
        return f"{self.stage}, rank {self.rank}" if self.stage in PER_RANK else self.stage


@dataclass(frozen=True)
class Selection:
    """The two sides to compare, and the filters on nodes."""

    before: Side
    after: Side
    module: str | None
    rewrite: str | None
    fold: bool

    @staticmethod
    def parse(
        world_sizes: Sequence[int],
        stages: str | Sequence[str] | None = None,
        rank: int | Sequence[int] = 0,
        module: str | None = None,
        rewrite: str | None = None,
        fold: bool = True,
    ) -> Selection:
        """Validate the arguments of ``Diff.select``, given each variant's number of ranks."""
        variants, ranks = (0, len(world_sizes) - 1), _pair("rank", rank, int)
        if stages is None:
            stages = "planned" if variants[1] or ranks[0] != ranks[1] else ("captured", "planned")
        before, after = map(Side, variants, _pair("stages", stages, str), ranks)
        for side in (before, after):
            if side.stage not in STAGES:
                hint = choices_hint(side.stage, STAGES)
                raise OptionError(f"There is no stage {side.stage!r}.{hint}")
            if not 0 <= side.rank < (size := world_sizes[side.variant]):
                raise OptionError(f"There is no rank {side.rank}: they run from 0 to {size - 1}.")
        if not isinstance(module, str | None):
            raise OptionError(f"module={module!r} is not valid. It must be a module's path.")
        return Selection(
            before, after, module or None, _rewrite(rewrite) if rewrite else None, fold
        )

    def shows(self, node: Node) -> bool:
        has_rewrite = not self.rewrite or any(self.rewrite in r.rewrites for r in node.reports)
        return has_rewrite and (not self.module or is_inside(node.module, self.module))

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"before": self.before._asdict(), "after": self.after._asdict()}


def is_inside(path: str, pattern: str) -> bool:
    """Whether ``pattern`` matches complete names in ``path``: ``up.1`` does not match ``up.10``."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def _pair(name: str, given: Any, kind: type[Any]) -> tuple[Any, Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    if len(items) not in (1, 2) or any(type(item) is not kind for item in items):
        raise OptionError(f"{name}={given!r} is not valid. Give one, or two to compare.")
    return items[0], items[-1]


def _rewrite(given: str) -> str:
    """Return the one rewrite whose name contains ``given``, ignoring case and punctuation."""

    def plain(name: object) -> str:
        return "".join(filter(str.isalnum, str(name).lower()))

    found = [name for name in REWRITES if plain(given) in plain(name)]
    if len(found) != 1:
        raise OptionError(f"{given!r} does not name one rewrite.{choices_hint(given, REWRITES)}")
    return found[0]
