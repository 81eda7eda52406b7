"""What each part does. A trial returns rows for the report, and judges nothing."""

import hashlib
import os
import platform
import statistics
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import diffusers
import torch
import torch.distributed as dist
from torch._inductor import config as inductor_config

import fxvae
from fxvae.api.backend import vae_pp
from fxvae.cli.models.presets import build_preset, cast
from fxvae.driver.compile import compile_rank
from fxvae.driver.plan import partition
from fxvae.options import Options
from fxvae.report.explanation import Explanation
from tests.gpu.replay import replay
from tests.smallest import SMALLEST
from tests.splitting import relative_error, run_split, visit_graphs
from tests.zoo import ZOO

#: For a CPU, where only the kit is under test: models of one resolution, which have few kernels.
ONE_LEVEL = {
    "sd": {
        "down_block_types": ("DownEncoderBlock2D",),
        "up_block_types": ("UpDecoderBlock2D",),
        "block_out_channels": (8,),
    },
    "wan21": {"dim_mult": [1], "temperal_downsample": []},
}
#: For the checks on a GPU: a latent's height and width, and the grid.
TINY = {"sd": ((12, 11), (2, 2)), "wan21": ((12, 11), (2, 1))}
#: For the timings on a GPU: the preset, its latent, and the ranks.
FULL_SIZE = {"sd": ("sd", (1, 4, 128, 128), 4), "wan21": ("wan2.1", (1, 16, 3, 90, 160), 8)}
#: A rank that gathered everything would have a share of 2 or more.
LARGEST_SHARE = 1.25


@dataclass
class Workload:
    """A decoder and its latent. ``truth`` is the result in float32."""

    vae: torch.nn.Module
    latent: torch.Tensor
    title: str
    #: Rows and columns, or a number of ranks.
    grid: tuple[int, int] | int

    @classmethod
    def of(cls, name, size, dtype, device):
        if size == "one-level" or device == "cpu":
            size, grid = "one-level", 2
            case = replace(SMALLEST[name], config=SMALLEST[name].config | ONE_LEVEL[name])
            frames = 3 if case.frames else None  # Fewer would be gathered at once.
            vae, latent = case.build(), case.latent(8, 7, frames)
        elif size == "tiny":
            extents, grid = TINY[name]
            vae, latent = ZOO[name].build(), ZOO[name].latent(*extents)
        else:
            preset, shape, grid = FULL_SIZE[name]
            vae, latent = build_preset(preset), torch.randn(shape)
        title = f"{size} {name}, latent {list(latent.shape)}, {dtype}"
        work = cls(vae.to(device), latent.to(device), title, grid)
        work.truth = work.decode(work.latent)
        work.latent = work.latent.to(getattr(torch, dtype))
        cast(vae, work.latent.dtype)
        return work

    def decode(self, latent):
        return self.vae.decode(latent).sample

    def row(self, what, result, plan=None):
        """Twice eager's own rounding is allowed. In float32 that is none, so there is a floor."""
        rounding = relative_error(self.decode(self.latent), self.truth)
        row = {
            "what": f"{self.title}: {what}",
            "error": relative_error(result, self.truth),
            "allowed": max(1e-4, 2 * rounding),
        }
        return row | ({"share": plan.work_share, "allowed share": LARGEST_SHARE} if plan else {})

    def timed(self, call, first_call):
        eager = _times(partial(self.decode, self.latent), self.latent.device)
        times = _times(call, self.latent.device)
        return {"first call": first_call, "times": times, "eager times": eager}


def run(name, *args):
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    # On a CPU only the kit is under test, and C++ without vectors compiles in less time.
    inductor_config.cpp.vec_isa_ok = False
    with torch.no_grad():
        return globals()[name](*args)


def describe_machine(device):
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. DEVICE=cpu tests the kit without one.")
    name = f"{platform.machine()} CPU, on which the figures only show that the kit works"
    if device == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        name = (
            f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"
        )
    sources = sorted(Path(fxvae.__file__).parent.rglob("*.py"))
    return {
        "device": name,
        "software": f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"diffusers {diffusers.__version__}",
        "digest of fxvae": hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12],
    }


def check_simulated(name, dtype, device):
    work = Workload.of(name, "tiny", dtype, device)
    outcome = run_split(work.decode, work.latent, grid=work.grid, compiler="inductor")
    for first, *others in outcome.returned:
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0, msg="The ranks disagree.")
    return [work.row(f"{outcome.plan.world_size} simulated ranks", outcome.result, outcome.plan)]


def check_group(device):
    """The backend in a real group; then, as one rank exchanges nothing, a rank of two in it."""
    with _group_of_one(device) as group:
        backend = f"{dist.get_backend()} group of one"
        work = Workload.of("sd", "one-level", "float32", device)
        with fxvae.observe() as seen:
            result = torch.compile(work.decode, backend=vae_pp)(work.latent)
        assert seen.explanation, "The call did not reach the backend."
        whole = work.row(f"the backend in a {backend}", result)
        work = Workload.of("wan21", "one-level", "float32", device)
        result, plan, *_ = _share(work, group)
        return [whole, work.row(f"a rank's collectives in a {backend}", result, plan)]


def time_share(name, convolution, device):
    work = _full_size(name, device)
    with _group_of_one(device) as group:
        result, plan, call, first_call = _share(work, group, convolution=convolution)
        row = work.row(f"the busiest of {plan.world_size} ranks, {convolution}", result, plan)
        return [row | work.timed(call, first_call)]


def time_plain(name, device):
    work = _full_size(name, device)
    call = partial(torch.compile(work.decode), work.latent)
    result, first_call = _once(call, work.latent.device)
    return [work.row("plain torch.compile", result) | work.timed(call, first_call)]


def _full_size(name, device):
    return Workload.of(name, "full-size", "float32" if device == "cpu" else "bfloat16", device)


def _share(work, group, **given):
    """The busiest rank's result, the plan, a function that runs it again, and its first time."""
    options, found = Options.parse({"compiler": "inductor", "on_unsupported": "error", **given}), []

    def visit(source, values):
        planned, inputs = partition(source, values, work.grid, options), source.tensors(values)
        plan = Explanation([planned])
        module = replay(planned, inputs, plan.work.index(max(plan.work)), group)
        start = time.perf_counter()
        call = partial(compile_rank(planned, module, inputs), *inputs)
        returned, _ = _once(call, work.latent.device)
        found.extend([plan, call, time.perf_counter() - start])
        return planned.results.finish(inputs, returned)

    return visit_graphs(work.decode, [work.latent], visit, fullgraph=True), *found


@contextmanager
def _group_of_one(device):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # There may be no network.
        os.environ.setdefault(name, "lo")
    backend, timeout = "nccl" if device == "cuda" else "gloo", timedelta(seconds=120)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield dist.group.WORLD
    dist.destroy_process_group()  # Not after a failure, when it could wait.


def _once(call, device):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    result = call()
    synchronize()
    return result, time.perf_counter() - start


def _times(call, device, warm_up=2, rounds=11):
    seconds = [_once(call, device)[1] for _ in range(warm_up + rounds)][warm_up:]
    return {"median": statistics.median(seconds), "least": min(seconds), "most": max(seconds)}
