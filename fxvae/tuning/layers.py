"""Times each kind of convolution in a call by itself: direct, and in its Winograd forms."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fxvae.cost.winograd import Forms, direct_layer, library_share
from fxvae.cost.work import call_work, unsplit_work
from fxvae.driver.partitioned import PartitionedProgram
from fxvae.driver.plan import forms_for
from fxvae.errors import FxvaeError
from fxvae.geometry.indices import along
from fxvae.ir.instructions import Call
from fxvae.ir.ops import aten
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import Form, Layer
from fxvae.options import Options
from fxvae.options.choices import Choices
from fxvae.tuning.outcome import headline
from fxvae.tuning.probes import Probe, on_this_device, random_operand
from fxvae.tuning.rounding import TOO_FAR, Reference
from fxvae.tuning.timing import median_seconds

#: So many forms of a layer are timed, of those that are predicted to be fastest.
_MOST_FORMS = 5
#: The form that the cost model takes stays, unless another needs at most this share of its time.
_CLEARLY = 0.97
#: A layer is timed on so few rows that it takes about this long, and has at most so many inputs.
_SECONDS, _ELEMENTS = 0.03, 2**25
#: Rows are cut in steps that every size of tile divides, so that the last tile is as full.
_ROWS = 12
#: On fewer positions, a form wins for reasons that do not hold at other sizes.
_TYPICAL_POSITIONS = 1024


class _Call(NamedTuple):
    """A rank's call of a convolution."""

    input: TensorType
    weight: TensorType
    #: The arguments after the bias.
    settings: tuple[Any, ...]


@dataclass
class Kind:
    """The layers of a call that get one form."""

    forms: Forms
    direct: Layer
    #: The form that they have with no tuning, and those that they may take, direct first.
    usual: Form
    candidates: Sequence[Form]
    #: The multiply-adds that the busiest rank makes in each call, over all its repeats.
    work: Counter[_Call] = field(default_factory=Counter)
    #: The forms that have failed, each with the reason.
    rejected: dict[Form, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.forms.kind(self.direct)

    @property
    def is_typical(self) -> bool:
        """Whether its winner is likely to win at other sizes too."""
        return any(x.numel // x.shape[1] >= _TYPICAL_POSITIONS for x, _, _ in self.work)

    @property
    def rejections(self) -> dict[str, str]:
        channels = f"{self.direct.input.shape[1]} to {self.direct.channels} channels"
        return {
            f"{replace(self.direct, form=x)} for {channels}": why
            for x, why in self.rejected.items()
        }

    def name_in(self, form: Form) -> str:
        return self.forms.name(replace(self.direct, form=form))

    def fastest(self, rates: Mapping[str, float], is_fused: bool = False) -> Form:
        """Return the winner by the measured rates. A form with no rate has failed its check."""

        def cost(form: Form) -> float:
            share = _CLEARLY if form == self.usual else 1
            if is_fused and max(form) > 1 and not self.forms.uses_kernel(self.direct):
                layer = replace(self.direct, form=form)  # It was timed with nothing to fuse with.
                share *= library_share(layer) / library_share(layer, is_alone=True)
            return share / rates[self.name_in(form)]

        return min((form for form in self.candidates if self.name_in(form) in rates), key=cost)


def kinds_of(plans: Sequence[tuple[PartitionedProgram, int]]) -> list[Kind]:
    """List the kinds of convolution in plans that run so many times, the most work first."""
    kinds: dict[str, Kind] = {}
    for planned, count in plans:
        forms, ranks = forms_for(planned.options, planned.decisions), range(planned.plan.grid.size)
        for step in planned.plan.steps:
            is_convolution = step.node.target is aten.convolution.default
            calls = [(each, rank) for each in _convolutions(step.instructions) for rank in ranks]
            if not (is_convolution and calls and (direct := direct_layer(step.node))):
                continue
            if (name := forms.kind(direct)) not in kinds:
                kinds[name] = _kind(step.node, direct, forms, planned.options)
            call, rank = max(calls, key=lambda pair: call_work(*pair))
            kinds[name].work[_on_rank(call, rank)] += call_work(call, rank) * count
    return sorted(kinds.values(), key=lambda kind: -kind.work.total())


def may_choose_forms(options: Options) -> bool:
    return options.convolution == "auto" and options.optimize


def measure_rates(kind: Kind, options: Options, usual_rate: float) -> dict[str, float]:
    """Return the rate of each form that passes the check of rounding, by its name."""
    seconds = dict.fromkeys(kind.candidates, 0.0)
    for call, work in kind.work.items():
        each_run = call.weight.numel * call.input.numel / call.input.shape[1]
        share = min(_SECONDS * usual_rate / each_run, _ELEMENTS / call.input.numel)
        rates = _rates(kind, list(seconds), _cropped(call, share), options)
        seconds = {form: seconds[form] + work / rate for form, rate in rates.items()}
    return {kind.name_in(form): kind.work.total() / each for form, each in seconds.items()}


def _rates(kind: Kind, forms: Sequence[Form], call: _Call, options: Options) -> dict[Form, float]:
    """Time one call in some forms. The first is the reference for the rounding of the others."""
    kernel, convolve = _unfolded(call) if kind.direct.upsamples else _as_it_is(call)
    operands = [random_operand(type_, options) for type_ in (call.input, kernel)]
    operands[1] /= math.sqrt(kernel.numel / kernel.shape[0])

    def compiled(form: Form) -> Probe:
        choices = Choices(forms={kind.name: form})
        return on_this_device(convolve, operands, replace(options, choices=choices))

    first = compiled(forms[0])
    reference, passed = Reference.of(first.run()), {forms[0]: first}
    for form in forms[1:]:
        try:
            probe = compiled(form)
            fault = "" if reference.allows(probe.run()) else TOO_FAR
        except (FxvaeError, torch.OutOfMemoryError) as error:
            fault = headline(error)
        if fault:
            kind.rejected[form] = fault
        elif [x.form for x in probe.planned.decisions.winograd_layers.values()] == [form]:
            passed[form] = probe
    times = median_seconds([probe.run for probe in passed.values()], call.input.device)
    work = unsplit_work(first.planned.plan.program)
    return {form: work / each for form, each in zip(passed, times, strict=True)}


def _as_it_is(call: _Call) -> tuple[TensorType, Callable[..., Any]]:
    """Return the type of a call's weight, and the call as a function of its input and weight."""
    return call.weight, lambda x, weight: aten.convolution.default(x, weight, None, *call.settings)


def _unfolded(call: _Call) -> tuple[TensorType, Callable[..., Any]]:
    """The same as an upsampling and a convolution, as only those get the forms of their fold."""
    (inputs, outputs, *folded), (factors, trimmed, *_) = call.weight.shape, call.settings
    taps = [count - factor + 1 for count, factor in zip(folded, factors, strict=True)]
    padding = [max(count - 1 - trim, 0) for count, trim in zip(taps, trimmed, strict=True)]
    nearest = aten.upsample_nearest2d if len(taps) == 2 else aten.upsample_nearest3d
    ones, zeros = [1] * len(taps), [0] * len(taps)

    def convolve(x: Any, weight: Any) -> Any:
        x = nearest.vec(x, None, list(map(float, factors)))
        return aten.convolution.default(x, weight, None, ones, padding, ones, False, zeros, 1)

    return replace(call.weight, shape=(outputs, inputs, *taps)), convolve


def _kind(node: fx.Node, direct: Layer, forms: Forms, options: Options) -> Kind:
    is_direct = options.convolution == "direct" or not options.optimize
    usual = direct.form if is_direct else (forms.layer(node) or direct).form
    if not may_choose_forms(options):
        return Kind(forms, direct, usual, [usual])
    best = [each.form for each in forms.candidates(direct)[:_MOST_FORMS]]
    return Kind(forms, direct, usual, list(dict.fromkeys([direct.form, usual, *best])))


def _convolutions(instructions: Sequence[object]) -> Iterator[Call]:
    calls = (each for each in instructions if isinstance(each, Call))
    return (call for call in calls if call.function is aten.convolution.default)


def _on_rank(call: Call, rank: int) -> _Call:
    (x, weight, _, *settings), _ = call.arguments(rank, lambda buffer: buffer.on(rank))
    return _Call(x, weight, tuple(tuple(v) if isinstance(v, list) else v for v in settings))


def _cropped(call: _Call, share: float) -> _Call:
    """Return a call on about this share of the rows, or of the samples of audio."""
    shape = call.input.shape
    dim = max(len(shape) - 2, 2)
    spare = shape[dim] - max(int(shape[dim] * share), _ROWS + call.weight.shape[dim])
    rows = shape[dim] - max(spare, 0) // _ROWS * _ROWS
    return call._replace(input=replace(call.input, shape=along(shape, dim, rows)))
