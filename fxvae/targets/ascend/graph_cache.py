"""Keeps what CANN compiles on disk, so that a restart compiles nothing.

Given a folder and a key, GE loads its files there, or else compiles and writes them. It never looks
at the graph, the options or its own version. So the key here is a hash of all of those.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fxvae.ir.digest import digest
from fxvae.support._torch.distributed import group_tagged
from fxvae.targets.ascend import vendor
from fxvae.targets.cache_entry import explaining_timeouts, is_intact, lock_of, writing
from fxvae.targets.cache_folder import KERNELS, cache_folders

#: Variables that select CANN's operators, or change the code that it makes.
_ENVIRONMENT = (
    "ASCEND_CUSTOM_OPP_PATH",
    "ASCEND_OPP_PATH",
    "AUTOFUSE_FLAGS",
    "HCCL_ALGO",
    "HCCL_BUFFSIZE",
    "HCCL_DETERMINISTIC",
    "HCCL_OP_EXPANSION_MODE",
)


def compile_cached(key: str, compile_: Callable[[Mapping[str, str]], None]) -> None:
    """Have CANN load a graph, or else compile it. ``compile_`` takes GE's options for that."""
    name = digest([key])
    *read_only, folder = (each / KERNELS / f"ge-{name}" for each in cache_folders())
    options = {"ge.graph_compiler_cache_dir": str(folder), "ge.graph_key": name}
    with explaining_timeouts(), lock_of(folder):
        # Even to read an entry, GE opens a file in it for writing.
        if not is_intact(folder, key) and (found := _first_intact(read_only, key)):
            with writing(folder, key):
                shutil.copytree(found, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
                folder.chmod(0o755)
        if is_intact(folder, key):
            with suppress(RuntimeError):  # If the graph is at fault, the next attempt says so.
                compile_(options)
                return
        with writing(folder, key):
            compile_(options)


def key_of(graph: Any, options: Mapping[str, str]) -> str:
    """Describe all that the compiled form of torchair's graph depends on."""
    nodes = hashlib.sha256()
    for node in graph.op:  # Not the graph's own name, which counts those that came before it.
        nodes.update(node.SerializeToString(deterministic=True))
    groups = (group_tagged(tag, ranks) for ranks, tag in graph.used_process_group.values())
    npu = vendor.load_torch_npu().npu
    facts = {
        "nodes": nodes.hexdigest(),
        "ranks": [(group.rank(), group.size(), npu.current_device()) for group in groups],
        "device": npu.get_device_name(),
        "versions": (torch.__version__, vendor.load_torch_npu().__version__, vendor.cann_version()),
        "hf32": (npu.conv.allow_hf32, npu.matmul.allow_hf32),
        **{name: os.environ.get(name) for name in _ENVIRONMENT},
        **options,
    }
    return "\n".join(f"{name}={value}" for name, value in sorted(facts.items()))


def _first_intact(folders: list[Path], key: str) -> Path | None:
    return next((folder for folder in folders if is_intact(folder, key)), None)
