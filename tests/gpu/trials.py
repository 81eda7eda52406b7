"""What each part does. A trial returns rows for the report, and judges nothing."""

import copy
import hashlib
import os
import platform
import statistics
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import diffusers
import torch
import torch.distributed as dist
from torch._inductor import config as inductor_config

import fxvae
from fxvae.api.backend import vae_pp
from fxvae.cli.contest.contender import Contender, Task
from fxvae.cli.contest.turns import Contest
from fxvae.cli.launch.calls import timed
from fxvae.cli.launch.comparison import least_limit
from fxvae.cli.models.loading import locate
from fxvae.cli.models.presets import build_preset, cast
from fxvae.driver.compile import compile_rank
from fxvae.driver.plan import lower_rank, partition
from fxvae.options import Options
from fxvae.report.explanation import Explanation
from fxvae.runtime.devices import numbered
from fxvae.runtime.dispatch import Call, Dispatcher
from fxvae.runtime.executable import Executable
from fxvae.runtime.graphs.capture import Capture
from fxvae.runtime.graphs.device_graph import DeviceGraph, Step
from fxvae.support.group_info import GroupInfo
from tests.gpu.replay import replay
from tests.gpu.runner import SECONDS
from tests.replaying import replaying
from tests.smallest import SMALLEST
from tests.splitting import relative_error, run_split, skip, visit_graphs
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
#: The contenders of a part, besides eager. Together they would not end within one part's time.
LINEUPS = {
    "fxvae": {
        "fxvae": {"kind": "fxvae"},
        "fxvae, no graphs": {"kind": "fxvae", "options": {"device_graphs": False}},
        "fxvae, Winograd": {"kind": "fxvae", "options": {"convolution": "winograd"}},
    },
    "plain": {"plain torch.compile": {"kind": "compile"}},
    "tuned": {"fxvae": {"kind": "fxvae"}, "fxvae, tuned": {"kind": "fxvae", "tunes": True}},
    "winograd": {
        each: {"kind": "fxvae", "options": {"convolution": each}} for each in ("direct", "winograd")
    },
}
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

    def timed(self, call, first_call, warm_up=2, rounds=11):
        """A call that ``fxvae bench`` cannot make, in turns with eager."""
        calls, device = (call, partial(self.decode, self.latent)), self.latent.device
        seconds = [[timed(each, device)[1] for each in calls] for _ in range(warm_up + rounds)]
        times, eager = map(_summary, zip(*seconds[warm_up:], strict=True))
        return {"first call": first_call, "times": times, "eager times": eager}


def run(name, *args):
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    # On a CPU only the kit is under test, and C++ without vectors compiles in less time.
    inductor_config.cpp.vec_isa_ok = False
    with torch.no_grad(), replaying() if "cpu" in args else nullcontext():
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
        share = _Share(work, group)
        result = share.warm(graphs=False)()
        return [whole, work.row(f"a rank's collectives in a {backend}", result, share.plan)]


def check_graphs(device):
    """Device graphs through the public API, then around a rank's collectives in a real group."""
    rows = []
    for name in ONE_LEVEL:
        work = Workload.of(name, "one-level", "float32", device)
        if name == "wan21":  # Long enough to be replayed.
            work.latent = torch.cat([work.latent] * 6, 2)
        plain = copy.deepcopy(work)
        with fxvae.parallelize(work.vae, device_graphs=True), _counting_replays() as replays:
            for call in range(6):
                for each in (work, plain) if call == 4 else ():
                    each.vae.decoder.conv_in.weight.data.neg_()
                plain.latent, before = torch.randn_like(work.latent), replays.call_count
                result = work.decode(plain.latent)
                if call >= 3:
                    assert replays.call_count > before, f"Call {call} has replayed no graph."
                    plain.truth = plain.decode(plain.latent)
                    rows.append(plain.row(f"call {call}, with a weight changed at 4", result))
    with _group_of_one(device) as group:
        work = Workload.of("sd", "one-level", "float32", device)
        share = _Share(work, group)
        what = f"a graph with a rank's collectives in a {dist.get_backend()} group of one"
        return [*rows, work.row(what, share.warm(graphs=True)(), share.plan)]


def time_share(name, convolution, device):
    work, rows = _full_size(name, device), []
    with _group_of_one(device) as group:
        share = _Share(work, group, convolution=convolution)
        for graphs in (False, True):
            call, first_call = timed(partial(share.warm, graphs), work.latent.device)
            what = f"the busiest of {share.plan.world_size} ranks, {convolution}, {graphs=}"
            rows.append(work.row(what, call(), share.plan) | work.timed(call, first_call))
    return rows


def bench(name, lineup, device):
    """The whole decode on one device, as ``fxvae bench`` measures it."""
    if device == "cpu":
        work = Workload.of(name, "one-level", "float32", device)
        return _bench_of(work.vae, work.latent.shape, lineup, device)
    preset, shape, _ = FULL_SIZE[name]
    return _contest(locate(preset), shape, lineup, device)


def bench_layers(channels, device):
    """Ten 3×3 convolutions of one width, with the norms and the sums between them."""
    channels, side = (channels // 32, 8) if device == "cpu" else (channels, 256)
    config = {"block_out_channels": (channels,), "norm_num_groups": 8, "layers_per_block": 2}
    vae = diffusers.AutoencoderKL(**config, mid_block_add_attention=False)
    return _bench_of(vae, (1, 4, side, side), "winograd", device)


def _bench_of(vae, shape, lineup, device):
    with tempfile.TemporaryDirectory() as folder:
        vae.save_pretrained(folder)
        return _contest(locate(folder), shape, lineup, device)


def _contest(source, shape, lineup, device):
    dtype, one = torch.float32 if device == "cpu" else torch.bfloat16, [numbered(device, 0)]
    contenders = [Contender("eager", "eager", one)]
    contenders += (Contender(name, devices=one, **x) for name, x in LINEUPS[lineup].items())
    task = Task(source, dtype, "decode", torch.randn(shape))
    # No part takes what another has tuned, and the user's own records stay as they are.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, FXVAE_TUNING_DIR=folder),
    ):
        eager, *rows = Contest(task, SECONDS, lambda *_: None).run(contenders)
    for row in (eager, *rows):
        assert not row.failure, f"{row.contender.name}: {row.failure}"
    return [
        {
            "what": f"{source.architecture.class_name}, latent {list(shape)}: {row.contender.name}",
            "error": row.error,
            "allowed": row.limit or least_limit(dtype),
            "first call": row.first_seconds,
            "times": _summary(row.seconds),
            "eager times": _summary(eager.seconds),
        }
        for row in rows
    ]


def _full_size(name, device):
    return Workload.of(name, "full-size", "float32" if device == "cpu" else "bfloat16", device)


class _Share:
    """The busiest rank of a workload, whose collectives run on ``group``."""

    def __init__(self, work, group, **given):
        self._group = GroupInfo(group)
        self._options = Options.parse({"compiler": "inductor", "on_unsupported": "error", **given})

        def visit(source, values):
            self._planned = partition(source, values, work.grid, self._options)
            self._weights, self._inputs = source.weights, source.tensors(values)
            return skip(self._planned, source, values)

        visit_graphs(work.decode, [work.latent], visit, fullgraph=True)
        self.plan = Explanation([self._planned])
        self._rank = self.plan.work.index(max(self.plan.work))

    def warm(self, graphs):
        """Compile it, and return a function that makes one more call of a single process."""
        planned, inputs, group = self._planned, self._inputs, self._group
        options, program = replace(self._options, device_graphs=graphs), planned.plan.program
        own = lower_rank(planned, self._rank, group.name).graph
        graph = DeviceGraph.of(own, options, group, program.device, program.weights, 1, fuses=True)
        module = replay(planned, inputs, self._rank, group.process_group)
        run = compile_rank(planned, module, inputs, graph.around)
        built = Executable(run, program.device, {}, (), None, is_pure=True, device_graphs=[graph])
        dispatch = partial(
            Dispatcher(options, self._weights), Call(group, 0, inputs, lambda *_: built)
        )
        dispatch(), dispatch()
        assert (graph.readiness is Step.REPLAY) == graphs, "There is no graph. See the warning."
        return lambda: dispatch().outputs[0]


def _counting_replays():
    return mock.patch.object(Capture, "replay", autospec=True, side_effect=Capture.replay)


@contextmanager
def _group_of_one(device):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # There may be no network.
        os.environ.setdefault(name, "lo")
    backend, timeout = "nccl" if device == "cuda" else "gloo", timedelta(seconds=120)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield dist.group.WORLD
    dist.destroy_process_group()  # Not after a failure, when it could wait.


def _summary(seconds):
    return {"median": statistics.median(seconds), "least": min(seconds), "most": max(seconds)}
