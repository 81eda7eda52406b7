"""Times the first calls of an inner rank of eight, over the stand-in for CANN.

    python -P bench/ascend_start.py wan2.2 21 13 [--authors FOLDER]

CANN takes no time there, so a call's time is what comes before CANN. It prints a line of JSON for
each count of latent frames, and uses only what every release has.
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

import fxvae
from fxvae.runtime.sync.store_exchange import StoreAllGather

RANK, RANKS = 3, 8
#: The latents of a picture of 1024 px and of 720p video, with None for the frames.
LATENTS = {"flux": (16, 128, 128), "wan2.1": (16, None, 90, 160), "wan2.2": (48, None, 44, 80)}


def preset(name):
    try:
        from fxvae.cli.models.presets import PRESETS
    except ImportError:
        from fxvae.models.presets import PRESETS

    return PRESETS[name].empty().eval()


def authors_own(name, clone):
    """Wan's wrapper, from a clone of Wan2.2. Its package needs CUDA, but this file stands alone."""
    sys.path.insert(0, str(clone / "wan/modules"))
    source = importlib.import_module(name.replace("wan", "vae").replace(".", "_"))
    with (
        mock.patch.object(torch, "load"),
        mock.patch.object(source.WanVAE_, "load_state_dict", lambda model, *_, **__: on_npu(model)),
    ):
        wrapper = getattr(source, f"{name.title().replace('.', '_')}_VAE")
        return wrapper(dtype=torch.bfloat16, device="npu")


def on_npu(model):
    return torch.nn.Module.to(model, torch.bfloat16).to_empty(device="npu")


def join():
    """Be one rank of a job, whose others say at once what this one says."""
    torch.npu.set_device(RANK)
    store = dist.HashStore()
    dist.init_process_group("hccl", rank=0, world_size=RANKS, store=store)
    dist.all_reduce(torch.zeros(1, device="npu"))  # It leaves the communicator's address behind.
    dist.destroy_process_group()
    dist.init_process_group("hccl", rank=RANK, world_size=RANKS, store=store)
    StoreAllGather._keys = lambda _, kind: [f"{kind}/{RANK}"] * RANKS
    torch.npu.get_device_properties = lambda *_: SimpleNamespace(total_memory=64 * 2**30)


@torch.no_grad()
def main(name, lengths, clone):
    join()
    vae = authors_own(name, clone) if clone else on_npu(preset(name))
    fxvae.parallelize(vae)
    for frames in lengths:
        shape = [size or frames for size in LATENTS[name]]
        z = torch.empty(shape, dtype=torch.bfloat16, device="npu")
        with tempfile.NamedTemporaryFile("r") as log:
            os.environ["STANDIN_GE_LOG"], start = log.name, time.thread_time()
            vae.decode([z] if clone else z[None])
            seconds, graphs = time.thread_time() - start, list(map(json.loads, log))
        print(json.dumps({"seconds": seconds, "graphs": graphs}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=LATENTS)
    parser.add_argument("frames", type=int, nargs="+")
    parser.add_argument("--authors", type=Path, help="a clone of Wan-Video/Wan2.2")
    arguments = parser.parse_args()
    main(arguments.model, arguments.frames, arguments.authors)
