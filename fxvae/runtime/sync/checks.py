"""Compares the options, shapes, values, weights and plans of a call between the ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from torch import Tensor

from fxvae.ir.digest import digest
from fxvae.ir.types import TensorType
from fxvae.options import OPTIONS, Options
from fxvae.runtime.rng import Generators
from fxvae.runtime.sync.call_order import CallOrigin, have_raced
from fxvae.runtime.sync.consistency import Advice, Facts
from fxvae.runtime.sync.values import Named, Values
from fxvae.support.once import warn_once
from fxvae.targets.bound_weights import Reading, Stamp

_SAME_CALL = Advice(
    "Every rank must make the same calls in the same order, with the same options and the same "
    "whole input. If only the values differ, seed all ranks alike.",
    waiver='Or pass inputs="broadcast" to use those of the first rank.',
)
_SAME_CALL_IN_PARTS = Advice(
    "Every rank must make the same calls in the same order, with the same options and the same "
    "whole input. This function has a graph break, and the code around it runs on each rank's own "
    "tensors and generators: seed all ranks alike.",
    waiver='No broadcast reaches those. If values differ only by rounding, pass inputs="trust".',
)
_SAME_MODEL = Advice(
    "Every rank must hold the same weights and settings, run the same versions of the code, and "
    "pass the same arguments under the same autocast."
)
_SAME_REQUEST = Advice(
    "Only equal values show that the ranks hold the same request, whatever the option inputs says."
)
_UNKNOWN_ORDER = (
    'Under inputs="broadcast", the ranks call from different threads with different values, so '
    "nothing shows that they hold the same request. Each gets the result of the first rank's. Keep "
    "the order of calls the same on every rank, as by calling from one thread."
)


def option_facts(options: Options) -> dict[str, str]:
    """Return the options on which all ranks must agree."""
    return {
        f"the option {name}": repr(getattr(options, name))
        for name, option in OPTIONS.items()
        if not option.is_per_rank
    } | {"the option grid": str(options.grid or "auto")}


class Wishes(NamedTuple):
    """How one rank would make a call. :class:`Agreement` says what comes of those of all."""

    steps: Sequence[int]
    memory_limit: int | None
    is_threaded: bool
    has_listener: bool
    is_op_by_op: bool


class Agreement(NamedTuple):
    """What the ranks know after the first exchange of a call."""

    #: The step for each device graph. None unless all have the same executable and weights.
    steps: Sequence[int] | None
    #: Whether the values of the inputs are known to agree, or else must be compared at the end.
    has_compared_data: bool
    #: Whether any rank calls from a thread other than its main one.
    is_threaded: bool
    #: Whether any rank follows the call's progress, and so may cancel it between two steps.
    has_listener: bool
    #: If the ranks have asked for different memory limits, the least.
    other_limit: int | None
    #: Whether only some ranks remember that the compiler has refused the graph.
    op_by_op_differs: bool


class CallChecks:
    """The checks for the calls of one function. They raise ``MismatchError`` on every rank.

    ``weights`` names the inputs that are weights, by position. ``has_graph_break`` says that other
    code runs before or after the function, on tensors that nobody has broadcast.
    """

    def __init__(self, options: Options, weights: Mapping[int, str], has_graph_break: bool) -> None:
        self._options, self._has_graph_break = options, has_graph_break
        cannot_broadcast = has_graph_break and options.inputs == "broadcast"
        self._mode = "check" if cannot_broadcast else options.inputs
        self._advice = _SAME_CALL_IN_PARTS if has_graph_break else _SAME_CALL
        self._facts = option_facts(options) | {"a graph break": str(has_graph_break)}
        self._summary = digest(self._facts.items())
        self._names: dict[tuple[int, ...], Named] = {}
        self._weights = {place: f"the weights {name}" for place, name in weights.items()}
        self._checked_weights = {} if self._mode == "trust" else self._weights
        #: The stamp that the weights had when all ranks were last found to agree.
        self._agreed: Stamp | None = None
        self._warned: set[str] = set()

    def broadcast_inputs(self, values: Values) -> list[int]:
        """Return the positions of the inputs that the first rank sends to the others."""
        data = self._data(values) if self._mode == "broadcast" else ()
        return [i for i in data if values.inputs[i].numel()]

    def hashed_inputs(self, values: Values) -> list[Tensor]:
        """Return the inputs other than weights whose values are compared in every call."""
        return [values.inputs[i] for i in self._data(values)] if self._mode == "check" else []

    def check_call(
        self, values: Values, reading: Reading, model: Facts | None, wishes: Wishes
    ) -> Agreement:
        """Compare the options and inputs. In the usual case this is one exchange of digests.

        ``model`` holds the facts of this rank's executable, if it has one.
        """
        data = map(values.inputs.__getitem__, self._data(values))
        types = [(x.shape, x.dtype, x.device.type) for x in data]
        summary = digest([(self._summary, types, *values.state.values())])
        known = digest([model]) if model is not None and self._has_agreed(reading) else None
        own = known, self._data_digest(values, reading), *wishes
        everyone = values.sync.agree_on(summary, partial(self._facts_of, values), self._advice, own)
        models, digests, steps, limits, threaded, listening, refused = zip(*everyone, strict=True)
        differ = len(set(digests) - {None}) > 1
        if differ:
            values.agree(self._data_values(values), self._advice)
        is_same = None not in models and len(set(models)) == 1
        return Agreement(
            steps=list(map(min, zip(*steps, strict=False))) if is_same else None,
            has_compared_data=differ or None not in digests,
            is_threaded=any(threaded),
            has_listener=any(listening),
            other_limit=min(filter(None, limits)) if len(set(limits)) > 1 else None,
            op_by_op_differs=len(set(refused)) > 1,
        )

    def check_model(self, values: Values, reading: Reading, model: Facts) -> None:
        """Compare the plans and the weights, after any rank has compiled or changed a weight."""
        weights = {i: name for i, name in self._checked_weights.items() if i not in values.state}
        found = reading.of_weights([values.inputs[i] for i in weights]) if weights else []
        self._agreed = None
        programs, digests = zip(*values.sync.share([digest([model]), digest(found)]), strict=True)
        if len(set(programs)) > 1:
            values.sync.agree({**model, **values.facts(weights)}, _SAME_MODEL)
        if len(set(digests)) > 1:  # They may only lie differently in memory.
            values.agree(weights, _SAME_MODEL)
        self._agreed = reading.verified() if self._checked_weights else None

    def check_request(self, values: Values, origin: CallOrigin) -> None:
        """Look for ranks that hold different requests, if threads call and values go unchecked.

        A pool that takes one request at a time must pass, though its ranks may use other workers,
        and may differ in their values as much as the option ``inputs`` allows.
        """
        if self._mode == "check":
            return
        data, origins = self._data_values(values), values.sync.share(origin)
        if self._mode == "trust":
            if have_raced(origins):
                values.agree({**data, **self._weights}, _SAME_REQUEST)
            elif not values.are_near(data):
                values.agree(data, _SAME_REQUEST)
        elif self._options.output != "first":  # The first rank always gets what it asked for.
            first, *others = origins
            may_differ = any(o["is_threaded"] and o["thread"] != first["thread"] for o in others)
            if have_raced(origins):
                values.agree(data, _SAME_REQUEST)
            elif may_differ and not values.are_near(data):
                warn_once("order", _UNKNOWN_ORDER, self._warned)

    def _data(self, values: Values) -> Named:
        """Name the inputs that are neither weights nor sharded."""
        key = len(values.inputs), *values.state
        if key not in self._names:
            places = sorted(range(len(values.inputs)) - self._weights.keys() - values.state.keys())
            names = ["the input"] if len(places) == 1 else map("input {}".format, count())
            self._names[key] = dict(zip(places, names, strict=False))
        return self._names[key]

    def _facts_of(self, values: Values) -> Facts:
        facts = dict(self._facts)
        for place, name in self._data(values).items():
            x = values.inputs[place]
            facts[f"the dtype and shape of {name}"] = f"{TensorType.of(x)} ({x.device.type})"
        return facts | {f"sharded input {n}": name for n, name in enumerate(values.state.values())}

    def _data_values(self, values: Values) -> Named:
        return {i: f"the values of {name}" for i, name in self._data(values).items()}

    def _data_digest(self, values: Values, reading: Reading) -> str | None:
        """Return a digest that differs between ranks if their values must be compared.

        None if it would take a wait for the device, which the call can put off.
        """
        if self._mode == "check":
            reading.start()
            return None if reading.may_assume else digest(reading.of_data())
        if self._mode == "trust" and self._has_graph_break:
            # The user can vouch for the arguments, but not for random numbers between two graphs.
            devices = dict.fromkeys(values.inputs[i].device for i in self._data(values))
            return digest(Generators(device).state() for device in devices)
        return ""

    def _has_agreed(self, reading: Reading) -> bool:
        """Whether the weights are as they were when all ranks last compared theirs."""
        if not self._checked_weights:
            return True
        before, now = self._agreed, reading.assumed()
        if before is None or before == now or reading.bound.is_frozen:
            return before == now
        return before.contents == now.contents and before.layouts == now.layouts  # As if offloaded.
