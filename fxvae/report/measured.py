"""Says which of a call's choices come from tuning. One that an option overrides does not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fxvae.cost.winograd import direct_layer
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.driver.plan import forms_for
from fxvae.ir.ops import aten, calls_to
from fxvae.support.messages import counted


def measured_choices(plans: Sequence[PartitionedProgram]) -> dict[str, Any]:
    """Return each such choice by the name of its option, and the passes of a clip's chunks."""
    found: dict[str, Any] = {}
    for planned in plans:
        options, chosen = planned.options, planned.options.choices
        is_open = {
            "grid": not options.grid and chosen.grid == planned.plan.grid,
            "hide_exchanges": options.hide_exchanges is None,
            "strided_conv": options.strided_conv == "auto",
            "passes": planned.role == "chunk" and not options.gives_memory,
            "device_graphs": options.wants_device_graphs is None,
            "compiler": options.compiler == "auto",
        }
        found |= {name: x for name, x in chosen.plain().items() if is_open.get(name)}
        if chosen.figures and (options.hardware == "auto" or not isinstance(options.hardware, str)):
            given = () if options.hardware == "auto" else options.hardware
            found["hardware"] = counted(len(chosen.figures.keys() - given), "figure")
    if kinds := set().union(*map(_measured_layers, plans)):
        found["convolution"] = f"{counted(len(kinds), 'kind')} of layer"
    return found


def _measured_layers(planned: PartitionedProgram) -> set[str]:
    options, forms = planned.options, forms_for(planned.options, planned.decisions)
    if options.convolution != "auto" or not options.optimize or not forms.measured:
        return set()
    convolutions = calls_to(planned.plan.program.graph, aten.convolution.default)
    return set(map(forms.kind, filter(None, map(direct_layer, convolutions)))) & set(forms.measured)
