"""Counts the machine instructions that a launch executes, from its code for sm_90.

A thread counts each instruction up to the kernel's last exit once, and each one in a loop once for
each trip. What follows that exit is the rare path of a division or a square root. Threads whose
elements lie outside the tensor count like any other.
"""

import math
import re
import subprocess
import tempfile
from functools import cache

import torch
import triton

from fxvae.targets.schedule import gpu
from fxvae.targets.schedule.gpu import handles


def instructions_of(launch):
    """The sum over all threads of all of a launch's kernels."""
    tiling, total = gpu.tiling_of(launch), 0
    for stage, blocks in tiling.stages:
        binary = _compiled(tiling.body, stage)
        threads = blocks * binary.metadata.num_warps * 32
        total += threads * executed(binary.asm["cubin"], _trips(launch, tiling, stage))
    return total


def spills_of(launch):
    """How many instructions of a launch's kernels store a register to local memory."""
    tiling = gpu.tiling_of(launch)
    cubins = (_compiled(tiling.body, stage).asm["cubin"] for stage, _ in tiling.stages)
    return sum("STL" in text for cubin in cubins for text in disassembled(cubin).values())


def _compiled(body, stage):
    source, types = gpu.write(body, stage)
    return handles.compiled(handles.define(source), types, torch.device("cuda:0"))


def executed(cubin, trips):
    code = disassembled(cubin)
    end = max(address for address, text in code.items() if text.endswith("EXIT"))
    jumps = ((re.search(r"BRA.*0x(\w+)", text), address) for address, text in code.items())
    loops = [range(int(jump[1], 16), address + 1) for jump, address in jumps if jump]
    return sum(trips if any(x in loop for loop in loops) else 1 for x in code if x <= end)


@cache
def disassembled(cubin):
    """Each instruction, by its address."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        text = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60
        ).stdout
    return {int(at, 16): x for at, x in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;", text)}


def _trips(launch, tiling, stage):
    """Those of a stage's longest loop: over its steps, or over the parts that it merges."""
    loops, (sizes, _) = launch.kernel.loops, launch.kernel.unpack(launch.numbers)
    tile = [*[1] * (len(loops) - 2), stage.rows, stage.columns]
    lengths = [(n, t) for n, t, loop in zip(sizes, tile, loops, strict=True) if loop.is_reduced]
    steps = math.prod(math.ceil(n / t) for n, t in lengths)
    if stage.only_pass is None:
        return steps
    parts = tiling.numbers[-1]
    own = steps / parts if stage.only_pass <= tiling.body.last_pass else 0
    return max(own, math.ceil(parts / lengths[-1][1]) if stage.only_pass else 0)
