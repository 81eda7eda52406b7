"""Makes a program that shows a fault as small as it can be while it still does."""

import re
from dataclasses import replace

from tests.fuzz.compare import compare


def shrink(program, verdict):
    """Return a program with the same kind of fault that no single step shrinks, and its verdict."""
    while True:
        sound = (smaller for smaller in _smaller(program) if smaller.is_sound())
        tried = ((smaller, compare(smaller)) for smaller in sound)
        found = next((pair for pair in tried if pair[1].kind == verdict.kind), None)
        if found is None:
            return program, verdict
        program, verdict = found


def _smaller(program):
    """Large steps come first."""
    body, options = program.body, program.options
    for count, statement in enumerate(body[:-1], 1):
        if statement.defines:
            yield replace(program, body=body[:count], returns=(statement.defines,))
    for place in reversed(range(len(body))):
        yield _without(program, place)
        if (name := body[place].defines) and body[place].reads:
            yield _renamed(_without(program, place, cascade=False), name, body[place].reads[0])
    for name in program.returns:
        yield replace(program, returns=tuple(each for each in program.returns if each != name))
    if len(program.arguments) > 1:
        yield replace(program, arguments=program.arguments[:-1])
    for name in sorted(options.keys() - {"compiler", "grid"}):
        yield replace(program, options={key: options[key] for key in options if key != name})
    for ranks in range(1, min(program.ranks, 4)):
        for grid in dict.fromkeys([(ranks, 1), (1, ranks)]):
            yield replace(program, ranks=ranks, options={**options, "grid": grid})


def _without(program, place, cascade=True):
    """Drop a statement and, with ``cascade``, all that needs it."""
    gone = {program.body[place].defines} if cascade else set()
    body = list(program.body[:place])
    for statement in program.body[place + 1 :]:
        if gone.isdisjoint(statement.reads):
            body.append(statement)
        else:
            gone.add(statement.defines)
    returns = tuple(name for name in program.returns if name not in gone)
    return replace(program, body=tuple(body), returns=returns)


def _renamed(program, old, new):
    def renamed(names):
        return tuple(dict.fromkeys(new if name == old else name for name in names))

    body = (
        replace(each, code=re.sub(rf"\b{old}\b", new, each.code), reads=renamed(each.reads))
        for each in program.body
    )
    return replace(program, body=tuple(body), returns=renamed(program.returns))
