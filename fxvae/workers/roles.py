"""Decides whether a handle has a leader, and sets this process up as that or as a follower."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fxvae.errors import OptionError
from fxvae.options import Options
from fxvae.options.parsers import COUNT, SWITCH
from fxvae.runtime.sync.checks import option_facts
from fxvae.runtime.sync.groups import find_group
from fxvae.workers.devices import chosen_devices
from fxvae.workers.follower import Follower
from fxvae.workers.leader import Leader, Parent
from fxvae.workers.meeting import meet
from fxvae.workers.requests import Requests
from fxvae.workers.team import Team
from fxvae.workers.workers import Workers

#: A leader has the queue, and each other rank a follower.
Role = Requests | Follower


@dataclass(frozen=True)
class Leadership:
    """The arguments of ``parallelize`` that concern a leader."""

    #: None for the ranks of a job.
    devices: Sequence[torch.device] | None
    leader_computes: bool
    max_queued: int

    @staticmethod
    def of(
        options: Mapping[str, Any],
        devices: Any,
        leader_computes: Any,
        max_queued: Any,
        home: torch.device,
    ) -> Leadership | None:
        """Validate them. None if every rank calls. ``home`` is where the model is."""
        computes, inputs = SWITCH("leader_computes", leader_computes), options.get("inputs")
        if devices is None and inputs != "leader":
            if not computes:
                raise OptionError(
                    'leader_computes=False needs a leader: inputs="leader", or devices.'
                )
            return None
        if devices is not None and (inputs not in (None, "leader") or options.get("group")):
            raise OptionError(
                "With devices, fxvae starts ranks of its own, and this process leads them. Leave "
                "out the options inputs and group."
            )
        if options.get("output") == "local":
            raise OptionError('With a leader, output="local" would lose the shards of the others.')
        chosen = None if devices is None else chosen_devices(devices, home)
        return Leadership(chosen, computes, COUNT("max_queued", max_queued))

    def check(self, options: Options) -> None:
        """Raise unless the options suit the ranks that compute."""
        ranks = len(self.devices) if self.devices else find_group(options.group).size
        if ranks == 1 and not self.leader_computes:
            raise OptionError("leader_computes=False needs another rank, and there is only one.")
        options.check_grid(ranks - (not self.leader_computes))

    def role(
        self, vae: Any, methods: Sequence[str], given: Mapping[str, Any], options: Options
    ) -> Role:
        """Connect the ranks. ``options`` is ``given``, parsed."""
        timeout = options.timeout
        if self.devices:
            start = partial(Workers, self.devices, self.leader_computes, timeout)
            return Requests(Parent(vae, methods, given, start), self.max_queued, timeout)
        group = find_group(options.group)
        facts = {"the methods": repr(methods), "leader_computes": str(self.leader_computes)}
        seat, links = meet(group, option_facts(options) | facts, self.leader_computes, timeout)
        if group.rank:
            return Follower(links.popitem()[1], seat, vae, methods, given)
        return Requests(Leader(vae, methods, given, Team(links, seat)), self.max_queued, timeout)
