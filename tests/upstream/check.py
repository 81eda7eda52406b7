"""Checks that the models in the folder CLONES are exact and split on three ranks."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import torch

import fxvae
from tests.ranks import on_ranks
from tests.splitting import relative_error
from tests.upstream.models import MODELS

RANKS = 3
TOLERANCE = 1e-4
#: Seven rows on three ranks leave the busiest 9/7 of an even share. Unsplit, it would have 3.
MOST_WORK = 1.4


class Row(NamedTuple):
    call: str
    error: float
    #: The busiest rank's multiply-adds in even shares.
    work_share: float
    graphs: int
    #: The number of ops that ran on gathered tensors.
    gathered: int
    warnings: list

    @property
    def holds(self):
        return self.error < TOLERANCE and self.work_share < MOST_WORK and not self.gathered


def tensors_in(result):
    if hasattr(result, "latent_dist"):
        return [result.latent_dist.mean, result.latent_dist.std]
    if hasattr(result, "posterior"):
        return [result.latent, result.posterior.mean, result.posterior.std]
    if hasattr(result, "sample"):
        return [result.sample]
    return list(result) if isinstance(result, list | Iterator) else [result]


def streamed(handle, clips):
    """Decode a list of one clip, as Wan takes it, in pieces of two latent frames."""
    with handle.stream() as stream:
        return [torch.cat([stream.decode([piece])[0] for piece in clips[0].split(2, 1)], 1)]


def check(clone, compiler):
    torch.manual_seed(0)
    rows = []
    for call, (holder, method, arguments, way) in MODELS[clone.name](clone).items():
        torch.manual_seed(1)  # LTX-2's decoder adds noise.
        expected = tensors_in(getattr(holder, method)(*arguments))
        torch.manual_seed(1)
        with (
            fxvae.parallelize(holder, methods=[method], compiler=compiler) as handle,
            fxvae.observe() as seen,
            warnings.catch_warnings(record=True, action="always") as heard,
        ):
            run = partial(streamed, handle) if way == "streamed" else getattr(holder, method)
            actual = tensors_in(run(*arguments))
        assert seen.was_split, [str(each.message) for each in heard]
        error = max(relative_error(*pair) for pair in zip(actual, expected, strict=True))
        said = [str(each.message) for each in heard if each.category is fxvae.FxvaeWarning]
        plan = seen.explanation
        is_chunked = any(each.role == "chunk" for each in plan._partitions)
        assert is_chunked == (way != "traced"), plan.notes
        gathered = plan.rewrites.get("fallback", 0)
        rows.append(tuple(Row(call, error, plan.work_share, plan.graphs, gathered, said)))
    return rows


@click.command(help=__doc__)
@click.argument("clones", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@click.option("--compiler", default="auto")
def main(clones, names, compiler):
    names = names or list(MODELS)
    if missing := [name for name in names if not (clones / name).is_dir()]:
        raise click.UsageError(
            f"{clones.resolve()} has no clone named {' or '.join(missing)}. "
            "Run: make test-upstream UPSTREAM=<the folder that holds the clones>"
        )
    failures = 0
    for name in names:
        found = on_ranks(RANKS, check, clones.resolve() / name, compiler, seconds=3600)
        for answers in zip(*found, strict=True):
            row = max(map(Row._make, answers), key=lambda each: (not each.holds, each.error))
            failures += not row.holds
            print(
                f"{'holds' if row.holds else 'FAILS'}  {name} {row.call}: error {row.error:.1e}, "
                f"{row.work_share:.2f} shares of work, {row.graphs} graphs, "
                f"{row.gathered} gathered ops",
                *(f"       {message}" for message in row.warnings),
                sep="\n",
                flush=True,
            )
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
