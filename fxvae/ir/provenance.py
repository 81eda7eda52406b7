"""Says where in the user's model a node comes from, for messages and reports."""

from __future__ import annotations

import re
from itertools import dropwhile
from pathlib import PurePath

import torch
from torch import fx

from fxvae.ir.metadata import info_of
from fxvae.ir.ops import op_name

_PLUMBING = frozenset(("L", "G", "getattr", "__dict__", "_modules"))


def module_path(node: fx.Node) -> str:
    """The module that a node ran in, such as ``decoder.up_blocks.0``. Empty outside any."""
    stack = info_of(node).source.nn_module_stack
    if not stack:
        return ""
    # Dynamo gives a Python expression, such as L['args'][0].__dict__['_modules']['decoder'].
    source, _ = next(reversed(stack.values()))
    words = re.findall(r"\w+", source)
    root, *names = [word for word in words if word not in _PLUMBING] or words
    bound = [index + 1 for index, name in enumerate(names) if name == "__self__"]
    path = names[max(bound, default=0) :]
    return ".".join(dropwhile(str.isdigit, path) if root == "args" else path) or root


def source_line(node: fx.Node) -> str:
    """The innermost line outside torch that made a node, such as ``resnet.py:326``, or empty."""
    frames = re.findall(r'File "(.+?)", line (\d+)', info_of(node).source.stack_trace or "")
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    return "".join(f"{PurePath(file).name}:{line}" for file, line in (outside or frames)[-1:])


def describe(node: fx.Node) -> str:
    """Name a node for a message, as in ``aten.sort in decoder.mid_block (model.py:88)``."""
    path, line = module_path(node), source_line(node)
    return op_name(node) + (f" in {path}" if path else "") + (f" ({line})" if line else "")
