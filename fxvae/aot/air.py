"""Writes a rank's graph as an ``.air`` file for Ascend's offline tools. Needs CANN, but no NPU."""

from __future__ import annotations

import contextlib
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from fxvae.aot.reader import Portable
from fxvae.errors import CompilerError, FxvaeWarning
from fxvae.support._torch.dispatch import FakeTensorMode
from fxvae.support._torch.distributed import as_only_rank
from fxvae.support._torch.inductor import as_compiler_of
from fxvae.support.group_info import GroupInfo
from fxvae.targets.ascend import torchair, vendor
from fxvae.targets.ascend.compilers import torchair_dialect
from fxvae.targets.ascend.legalize import LegalGraph, legalize


def can_write_air() -> bool:
    """Return whether this process can write ``.air`` files, and warn if it cannot."""
    try:
        vendor.load_front_end("torchair")
    except CompilerError as error:
        reason = str(error)
    else:
        if not dist.is_initialized():
            return True
        reason = "The converter must act as each rank in turn: export with no process group."
    message = f"The artifact will load for Ascend, but gets no .air files. {reason}"
    warnings.warn(message, FxvaeWarning, stacklevel=4)
    return False


def write_air(
    path: Path, portable: Portable, inputs: Sequence[Tensor], device_type: str, group: GroupInfo
) -> None:
    """Convert a portable program that was traced on ``device_type`` to a GE graph, and save it.

    The saved graph takes the program's inputs, weights included, and embeds its constants.
    """

    def place(stored: str) -> torch.device:
        return torch.device("npu:0" if stored == device_type else stored)

    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [torch.empty(x.shape, dtype=x.dtype, device=place(x.device.type)) for x in inputs]
    with (
        as_only_rank(group.rank, group.size) as group_name,
        tempfile.TemporaryDirectory(dir=path.parent) as scratch,
    ):
        module = portable.module(group_name, place, hold=lambda _: torch.device("cpu"))
        host_inputs = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in inputs]
        try:
            _convert(legalize(module, fakes, torchair_dialect()), host_inputs, scratch)
            (written,) = Path(scratch).rglob("*.air")
        except CompilerError:
            raise
        except Exception as error:
            raise CompilerError(
                f"torchair could not write the graph of rank {group.rank} as .air: {error}\n"
                'Export with compiler="auto" on the CPU, and pass the compiler to fxvae.load.'
            ) from error
        written.rename(path)


def _convert(legal: LegalGraph, inputs: Sequence[Tensor], folder: str) -> None:
    """Run torchair in export mode, which writes one ``.air`` file below ``folder``."""
    front_end = vendor.load_front_end("torchair")
    converter = vendor.load_front_end("torchair._ge_concrete_graph.fx2ge_converter")
    constants = [x.cpu().contiguous() for x in legal.constants]
    config = front_end.CompilerConfig()
    config.export.export_mode = True
    config.export.export_path_dir = folder
    config.export.export_name = "rank"
    config.export.weight_name = {id(x): f"constant_{i}" for i, x in enumerate(constants)}
    with torch.inference_mode(), as_compiler_of(legal.fake_mode), torchair.converting():
        compiled = front_end.get_compiler(config)(legal.gm, list(legal.inputs))
    # In this mode the first call runs nothing: it writes the file, and raises to say so.
    with torch.no_grad(), contextlib.suppress(converter.ExportSuccess):
        compiled(*inputs, *constants)
