"""A few generated changes, and proof that the comparison sees faults. `make fuzz` runs more."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fxvae
from tests.fuzz.changes import readings, settings
from tests.fuzz.changes.compare import compare, run_eagerly, summary
from tests.fuzz.changes.generate import generate
from tests.fuzz.changes.programs import Call, Change, Program
from tests.fuzz.changes.shrink import shrink
from tests.targets.schedule.interpreter import interpreted

_SEEDS = range(30)


def test_generated_changes_are_followed_as_in_eager():
    counts = Counter()
    with interpreted():
        for seed in _SEEDS:
            verdict = compare(program := generate(seed, "inductor"))
            if verdict.is_fault:
                program, verdict = shrink(program, verdict)
                pytest.fail(f"Seed {seed}: {verdict.kind}\n{program}{verdict.detail}")
            if all(reading.streams for reading in program.readings):  # Nothing speaks against it.
                counts += verdict.counts
    for when in ("", " after a change"):
        assert counts["replayed" + when] >= 0.75 * counts["long" + when] > 0, summary(counts)
    assert counts["streamed"] >= 0.5 * counts["stream"] > 0, summary(counts)


def test_a_seed_always_gives_the_same_program():
    assert str(generate(5)) == str(generate(5)) != str(generate(6))


def _every_reading():
    yield from (*readings.CODE, *readings.LAYERS, *readings.HOOKS, *readings.WEIGHTS)
    attribute, number = settings.PLACES[0], settings.VALUES[0]
    for value in settings.VALUES:
        for level in (0, None) if value.mutation else (0,):
            yield settings.setting("first", attribute, [], value, level)
    for place, container in zip(settings.PLACES, itertools.cycle(settings.CONTAINERS)):
        for level in range(1 + container.is_mutable):
            yield settings.setting("first", place, [container], number, level)


@torch.no_grad()
def test_each_change_shows_in_eager_and_leaves_torch_as_it_was():
    patched = F, torch.nn.SiLU, torch.nn.Conv3d
    before = [dict(vars(each)) for each in patched]
    for reading in _every_reading():
        steps = [Call(0, 2)]
        for change in reading.changes:
            steps += Change(change), Call(0, 2)
        program = Program("short", (reading,), tuple(steps), {})
        for old, new in itertools.pairwise(run_eagerly(program).values()):
            is_same = torch.allclose(old.results[0], new.results[0], 1e-3, 1e-3)
            assert not is_same or len(old.seen) != len(new.seen), str(program)
        run_eagerly(replace(program, steps=program.steps[:2]))  # This ends with its patch in place.
    assert [dict(vars(each)) for each in patched] == before
    assert not torch.nn.modules.module._global_forward_hooks


def test_a_stale_result_is_found_and_shrunk(monkeypatch):
    def freeze(vae):
        vae.decode = torch.jit.trace_module(vae, {"decode": torch.ones(1, 2, 6, 6)}).decode

    monkeypatch.setattr(fxvae, "parallelize", freeze)
    idle, missed = readings.WEIGHTS[0], readings.CODE[1]
    changes = Change(idle.changes[0]), Change(missed.changes[0])
    steps = Call(0, None), changes[0], Call(1, None), changes[1], Call(2, None), Call(3, None)
    program = Program("short", (idle, missed), steps, {})
    verdict = compare(program)
    assert verdict.kind == "wrong value"
    smallest, _ = shrink(program, verdict)
    assert (smallest.readings, smallest.steps) == ((missed,), (steps[0], *steps[3:5]))


def test_a_printed_program_runs_by_itself(capsys):
    reading = readings.WEIGHTS[0]
    steps = Call(0, None), Change(reading.changes[0]), Call(1, None)
    program = Program("compile", (reading,), steps, {"compiler": "eager"})
    with torch.no_grad():
        expected = [each.results[0].sum() for each in run_eagerly(program).values()]
        exec(str(program), {})
    assert capsys.readouterr().out.split() == list(map(str, expected))
