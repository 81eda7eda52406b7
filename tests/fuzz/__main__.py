"""Compares many generated programs with eager, and prints each fault as a small program."""

import gc
import multiprocessing
from collections import Counter
from functools import partial

import click
import torch

from tests.fuzz.compare import compare
from tests.fuzz.generate import generate
from tests.fuzz.ops import FAMILIES
from tests.fuzz.shrink import shrink
from tests.targets.schedule.interpreter import interpreted


def examine(compiler, shrinks, seed, **kind):
    if compiler == "schedule":
        with interpreted():
            return examine("inductor", shrinks, seed, **kind)
    program = generate(seed, compiler, **kind)
    verdict = compare(program)
    if verdict.is_fault and shrinks:
        program, verdict = shrink(program, verdict)
    return seed, str(program), verdict


@click.command(help=__doc__)
@click.option("--first", default=0, help="The first seed.")
@click.option("--count", default=2000)
@click.option(
    "--compiler", default="eager", help="Or inductor; or schedule, which interprets its kernels."
)
@click.option("--state", default="whole", help="Or sharded, with many more graph breaks.")
@click.option(
    "--favour",
    "favoured",
    multiple=True,
    type=click.Choice([name for name, each in FAMILIES.items() if not each.needs_gradients]),
    help="A family of ops.py to draw every second statement from. It may be repeated.",
)
@click.option("--longest", default=15, type=click.IntRange(3), help="The most statements.")
@click.option("--jobs", default=2)
@click.option("--shrink/--no-shrink", "shrinks", default=True)
@click.option("--refusals", is_flag=True, help="Also print the message of each refusal.")
def main(first, count, compiler, jobs, shrinks, refusals, **kind):
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # As in conftest.py.
    kinds, faults = Counter(), 0
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=200) as pool:
        found = pool.imap(partial(examine, compiler, shrinks, **kind), range(first, first + count))
        for _ in range(count):
            seed, program, verdict = found.next(timeout=1800)
            kinds[verdict.kind] += 1
            faults += verdict.is_fault
            if verdict.is_fault:
                print(f"== seed {seed}: {verdict.kind}\n{program}{verdict.detail}\n", flush=True)
            elif refusals and verdict.detail:
                print(f"seed {seed}: {verdict.detail}", flush=True)
    print(", ".join(f"{number} {kind}" for kind, number in kinds.most_common()))
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
