"""Makes a program that shows a fault as small as it can be while it still does."""

from dataclasses import replace

from tests.fuzz.changes.compare import EagerError, compare
from tests.fuzz.changes.programs import Call


def shrink(program, verdict):
    """Return a program with the same kind of fault that no single step shrinks, and its verdict."""
    for smaller in _smaller(program):
        try:
            found = compare(smaller)
        except EagerError:  # It has lost a change that a later one builds on.
            continue
        if found.kind == verdict.kind:
            return shrink(smaller, found)
    return program, verdict


def _smaller(program):
    """Large steps come first."""
    readings, steps = program.readings, program.steps
    for count, step in enumerate(steps[:-1], 1):
        if isinstance(step, Call):
            yield replace(program, steps=steps[:count])
    for reading in readings:
        yield replace(
            program,
            readings=tuple(each for each in readings if each is not reading),
            steps=tuple(x for x in steps if isinstance(x, Call) or x.code not in reading.changes),
        )
    for place in range(1, len(steps) - 1):
        yield replace(program, steps=steps[:place] + steps[place + 1 :])
