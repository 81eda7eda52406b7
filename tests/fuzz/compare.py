"""Runs a program eagerly and split, and says how the two differ."""

import traceback
import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

import fxvae
from fxvae.capture.strides import without_broadcast
from fxvae.runtime.choosing import partition_with_choices
from tests.fuzz.programs import BOUNDS, gradients_of
from tests.splitting import run_split

#: These name a cause and a remedy. Any other error is a fault.
_REFUSALS = (fxvae.OptionError, fxvae.UnsupportedOpError, fxvae.CaptureError)


class Verdict(NamedTuple):
    #: One of `GOOD`, or what went wrong.
    kind: str
    detail: str = ""

    @property
    def is_fault(self):
        return self.kind not in GOOD


GOOD = ("equal and split", "equal", "refused")


def compare(program, replays=False):
    """With ``replays``, it runs on the ranks of this process's group, after calls that capture."""
    with mock.patch("fxvae.chunking.bands.axis._THINNEST", 1):  # The tensors have few rows.
        return _compare(program, replays)


def _compare(program, replays):
    function, make_arguments = program.load()

    def outcome(run):
        """The tensors of a call, all else that must be equal by name, and the plans."""
        torch.manual_seed(0)
        with torch.set_grad_enabled(program.trains):
            results, plans = run(arguments := make_arguments())
        others = {"the next random number": torch.rand(())}
        if program.trains:
            others |= gradients_of(results[::2], function.__globals__["leaves"])
        return [x.detach() for x in (*arguments, *results)], others, plans

    run = partial(_replay, make_arguments) if replays else _run
    expected, wanted, _ = outcome(lambda arguments: (function(*arguments), []))
    try:
        with warnings.catch_warnings(action="ignore", category=fxvae.FxvaeWarning):
            actual, others, plans = outcome(partial(run, program, function))
    except fxvae.MemoryLimitError as error:
        if error.smallest <= program.options["memory_limit"]:
            return Verdict("wrong smallest limit", str(error))
        options = program.options | {"memory_limit": error.smallest}
        return compare(replace(program, options=options), replays)
    except _REFUSALS as error:
        return Verdict("refused", f"{type(error).__name__}: {error}")
    except Exception as error:
        return Verdict(type(error).__name__, traceback.format_exc(-3))

    _, tolerance = BOUNDS[program.dtype]
    names = [f"the argument {each.defines}" for each in program.arguments] + list(program.returns)
    if difference := _difference(names, actual, expected, tolerance):
        return Verdict("wrong value", difference)
    if difference := _difference(wanted, others.values(), wanted.values(), tolerance):
        return Verdict("wrong gradient or random state", difference)
    if "output" not in program.options:  # With that option each result is a tensor of its own.
        for number, name in enumerate(names):
            _overwrite(actual[number], number)
            _overwrite(expected[number], number)
            if difference := _difference(names, actual, expected, tolerance):
                return Verdict("wrong sharing", f"After a write to {name}: {difference}")
    layouts = (layout for plan in plans for step in plan.steps for layout in step.layouts)
    return Verdict("equal" if all(each.is_replicated for each in layouts) else "equal and split")


def _run(program, function, arguments):
    if program.ranks == 1:
        return torch.compile(function, backend="vae_pp", options=program.options)(*arguments), []
    options = {"on_unsupported": "gather", **program.options}
    if program.trains:
        return _simulate(function, arguments, program.ranks, options)
    outcome = run_split(function, *arguments, grid=options.pop("grid", program.ranks), **options)
    if "output" not in options:
        # Inductor fuses each rank's graph in its own way, so their sums may round differently.
        apart = 0 if options["compiler"] == "eager" else BOUNDS[program.dtype][1]
        for first, *others in outcome.returned:
            torch.testing.assert_close(others, [first] * len(others), rtol=apart, atol=apart)
    return outcome.result, [each.plan for each in outcome.partitions]


def _replay(make_arguments, program, function, arguments):
    """The calls before have other values, and the one after must leave the results alone."""
    compiled = torch.compile(function, backend="vae_pp", options=program.options)

    def call_on_others():
        others = make_arguments()
        for x in (x for x in others if x.is_floating_point()):
            without_broadcast(x, x).neg_()
        with torch.random.fork_rng():
            compiled(*others)

    call_on_others(), call_on_others()
    with fxvae.observe() as seen:
        results = compiled(*arguments)
    call_on_others()
    return results, [each.plan for each in seen.explanation._partitions] if seen.explanation else []


def _simulate(function, arguments, ranks, options):
    plans = []

    def noting(*args):
        planned = partition_with_choices(*args)
        plans.append(planned.plan)
        return planned

    with mock.patch("fxvae.frontend.simulation.partition_with_choices", noting):
        return fxvae.simulate(function, *arguments, world_size=ranks, **options), plans


def _difference(names, actual, expected, tolerance):
    for name, own, wanted in zip(names, actual, expected, strict=True):
        if (own is None) != (wanted is None):
            return f"{name} is None {'when split' if own is None else 'in eager'} only"
        try:
            torch.testing.assert_close(own, wanted, rtol=tolerance, atol=tolerance)
        except AssertionError as error:
            return f"{name}: {' '.join(str(error).split())}"
    return None


def _overwrite(x, number):
    """Give each element a value of its own, so that any other view of it shows where it lies."""
    for dim, stride in enumerate(x.stride()):
        x = x if stride else x.narrow(dim, 0, 1)
    x.copy_(torch.arange(x.numel()).view(x.shape).cos() + 2 * number)
