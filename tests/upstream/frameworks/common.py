import os
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

import fxvae
from fxvae.capture.direct import record
from fxvae.driver.partitioned import CapturedGraph
from fxvae.driver.plan import plan_graph
from fxvae.frontend.sandbox import Sandbox
from fxvae.options import Options
from fxvae.partition.registry import has_rule
from fxvae.report.explanation import Explanation


def repository(name):
    path = Path(os.environ["UPSTREAM"], name).resolve()
    assert path.is_dir(), f"Clone {name} into UPSTREAM, as docs/frameworks.md says."
    return path


def as_under_torchrun():
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    return rank, size


@contextmanager
def split_over(ranks):
    """Check that the block's work is shared by this many ranks, and none of it gathered."""
    with fxvae.observe() as seen, warnings.catch_warnings():
        warnings.simplefilter("error", fxvae.FxvaeWarning)
        yield seen
    assert seen.was_split
    assert seen.explanation.world_size == ranks
    assert seen.explanation.work_share < 1.3


def unbroken_bytes(vae, z, ranks, method="decode"):
    """What the busiest rank would receive if all the ops of a call were recorded as one graph."""
    sandbox = Sandbox(getattr(vae, method), vae)
    whole, _ = sandbox.run(lambda decode: record(decode, [z], {}, has_rule, [vae]))
    planned = plan_graph(CapturedGraph(whole.program, Options()), ranks)
    return max(Explanation([planned]).bytes_received)
