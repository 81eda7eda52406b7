"""Compares the options, shapes, values, weights and plans of a call between the ranks."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

from fxvae.ir.digest import digest
from fxvae.ir.fingerprint import weight_fingerprints
from fxvae.ir.types import TensorType
from fxvae.options import OPTIONS, Options
from fxvae.runtime.rng import Generators
from fxvae.runtime.sync.call_order import CallOrigin, have_raced
from fxvae.runtime.sync.consistency import Advice, Facts
from fxvae.runtime.sync.values import Named, Values
from fxvae.support._torch.dispatch import version_of
from fxvae.support.once import warn_once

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
        self._weights = {place: f"the weights {name}" for place, name in weights.items()}
        self._checked_weights = {} if self._mode == "trust" else self._weights
        #: The stamps that the weights had when all ranks were last found to agree.
        self._agreed: Hashable = None
        self._warned: set[str] = set()

    def broadcast_inputs(self, values: Values) -> list[int]:
        """Return the positions of the inputs that the first rank sends to the others."""
        data = self._data(values) if self._mode == "broadcast" else ()
        return [i for i in data if values.inputs[i].numel()]

    def check_call(
        self, values: Values, model: Facts | None, origin: CallOrigin
    ) -> tuple[bool, Sequence[CallOrigin]]:
        """Compare the options and inputs. In the usual case this is one exchange of digests.

        ``model`` holds the facts of this rank's executable, if it has one. Returns whether all
        ranks are known to hold the same executable and weights, and the thread that calls on each.
        """
        inputs, data = values.inputs, self._data(values)
        types = {i: f"{TensorType.of(inputs[i])} ({inputs[i].device.type})" for i in data}
        facts = self._facts | {f"the dtype and shape of {data[i]}": types[i] for i in data}
        facts |= {f"sharded input {n}": name for n, name in enumerate(values.state.values())}
        is_known = model is not None and self._agreed == self._weight_stamps(values)
        own = digest([model]) if is_known else None, self._data_digest(values), origin
        models, digests, origins = zip(*values.sync.agree(facts, self._advice, own), strict=True)
        if len(set(digests)) > 1:
            values.agree(self._data_values(values), self._advice)
        return None not in models and len(set(models)) == 1, origins

    def check_model(self, values: Values, model: Facts) -> None:
        """Compare the plans and the weights, after any rank has compiled or changed a weight."""
        weights = {i: name for i, name in self._checked_weights.items() if i not in values.state}
        own = digest([model]), digest(weight_fingerprints([values.inputs[i] for i in weights]))
        self._agreed = None
        programs, found = zip(*values.sync.share(own), strict=True)
        if len(set(programs)) > 1:
            values.sync.agree({**model, **values.facts(weights)}, _SAME_MODEL)
        if len(set(found)) > 1:  # They may only lie differently in memory.
            values.agree(weights, _SAME_MODEL)
        self._agreed = self._weight_stamps(values)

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
        places = sorted(set(range(len(values.inputs))) - self._weights.keys() - values.state.keys())
        return {i: "the input" if len(places) == 1 else f"input {n}" for n, i in enumerate(places)}

    def _data_values(self, values: Values) -> Named:
        return {i: f"the values of {name}" for i, name in self._data(values).items()}

    def _data_digest(self, values: Values) -> str:
        """Return a digest that differs between ranks if their values must be compared."""
        data = self._data(values)
        if self._mode == "check":
            return digest(values.fingerprints(data))
        if self._mode == "trust" and self._has_graph_break:
            # The user can vouch for the arguments, but not for random numbers between two graphs.
            devices = dict.fromkeys(values.inputs[i].device for i in data)
            return digest(Generators(device).state() for device in devices)
        return ""

    def _weight_stamps(self, values: Values) -> Hashable:
        """Return what changes with any weight. Only its contents show a write through ``.data``."""
        weights = [values.inputs[i] for i in self._checked_weights if i not in values.state]
        if self._options.weight_cache == "frozen":
            return tuple((x.data_ptr(), version_of(x)) for x in weights)
        return tuple(zip(weight_fingerprints(weights), map(Tensor.stride, weights), strict=True))
