"""Runs each part in a process of its own, under a time limit, and keeps the report current."""

import argparse
import multiprocessing
import sys
import tempfile
import time
import traceback
from fnmatch import fnmatch
from pathlib import Path

from tests.gpu import wheels
from tests.gpu.report import Report

#: The function in ``trials`` and its arguments. The cheap parts come first.
PARTS = {
    "group": ("check_group",),
    "graphs": ("check_graphs",),
    "check-sd-float32": ("check_simulated", "sd", "float32"),
    "check-sd-bfloat16": ("check_simulated", "sd", "bfloat16"),
    "check-wan-float32": ("check_simulated", "wan21", "float32"),
    "check-wan-bfloat16": ("check_simulated", "wan21", "bfloat16"),
    "bench-sd": ("bench", "sd", "fxvae"),
    "bench-sd-plain": ("bench", "sd", "plain"),
    "bench-sd-tuned": ("bench", "sd", "tuned"),
    "bench-wan": ("bench", "wan21", "fxvae"),
    "bench-wan-plain": ("bench", "wan21", "plain"),
    "winograd-256": ("bench_layers", 256),
    "winograd-512": ("bench_layers", 512),
    "winograd-1024": ("bench_layers", 1024),
    "share-sd": ("time_share", "sd", "direct"),
    "share-sd-winograd": ("time_share", "sd", "winograd"),
    "share-wan": ("time_share", "wan21", "direct"),
    "share-wan-winograd": ("time_share", "wan21", "winograd"),
}
#: So that a command of one part ends within ten minutes, and with a report.
SECONDS = 570


def main(argv=None):
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", default=["*"], help=f"patterns for {', '.join(PARTS)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="the report's folder")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit of each part")
    args = parser.parse_args(argv)
    for pattern in args.parts:
        if not any(fnmatch(name, pattern) for name in PARTS):
            parser.error(f"There is no part {pattern!r}. The parts are {', '.join(PARTS)}.")
    chosen = [name for name in PARTS if any(fnmatch(name, pattern) for pattern in args.parts)]

    with tempfile.TemporaryDirectory() as site:
        wheels.unpack(site)
        sys.path.append(site)  # Last, so that what is installed stays consistent with itself.
        machine = isolated(_trial, ("describe_machine", args.device), args.seconds)
        if "failure" in machine:
            sys.exit(machine["failure"])
        report = Report(args.out, machine["value"], list(PARTS))
        for name in chosen:
            print(f"{name} ...", flush=True)
            report.record(name, isolated(_trial, (*PARTS[name], args.device), args.seconds))
    print(f"\n{report}\nWritten to {report.path}.")
    return int(any(map(report.has_failed, chosen)))


def isolated(function, args, seconds):
    """Call a function in a new process. Return its "value" or its "failure", and its "seconds"."""
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, function, args))
    process.start()
    sender.close()
    try:
        if receiver.poll(seconds):
            outcome = receiver.recv()
            process.join(10)
        else:
            outcome = {"failure": f"No result in {seconds:g} s. Compiled code is kept: try again."}
    except EOFError:
        process.join(10)
        outcome = {"failure": f"The process died, with the status {process.exitcode}."}
    finally:
        process.kill()
        process.join(10)
    return outcome | {"seconds": time.monotonic() - start}


def _answer(sender, function, args):
    try:
        sender.send({"value": function(*args)})
    except SystemExit as refusal:
        sender.send({"failure": str(refusal)})
    except Exception:
        sender.send({"failure": traceback.format_exc()})


def _trial(name, *args):
    try:
        from tests.gpu import trials
    except ModuleNotFoundError as error:
        sys.exit(
            f"{sys.executable} has no {error.name}. It needs torch. `make gpu-kit`, on a machine "
            f"with a network, puts all else in {wheels.FOLDER.name}/."
        )
    return trials.run(name, *args)
