"""Settings for each process that runs tests. They save time, and keep a developer's tuning out."""

import gc
import os

import torch
from torch._dynamo import guards, symbolic_convert
from torch._inductor import config


def apply():
    torch.set_num_threads(1)
    os.environ["FXVAE_TUNING_DIR"] = os.devnull
    # Tracing makes millions of objects. At the usual rate the collector takes a fifth of its time.
    gc.set_threshold(100_000)
    # Inductor would start one Python for each instruction set, to see that it can import torch.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"], config.cpp.vec_isa_ok = "1", True
    # For logs that are off, Dynamo flushes the processor's caches to time each frame's guards, and
    # tokenizes each source file. That is a sixth of its time.
    guards.profile_guard_manager = lambda *_: 0.0
    symbolic_convert.get_funcname = lambda *_: None
