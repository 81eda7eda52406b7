"""Compiles each kernel once on a machine, and keeps it in the process and on disk.

``gpu`` writes nearly all kernels of a CUDA device, and Triton keeps those. Inductor writes the
rest. Such a kernel has one *variant* for typical sizes. A launch that its guards refuse gets
another, which is written for that launch. Each variant is a folder in one of the cache folders.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import torch

from fxvae.ir.digest import digest
from fxvae.support._torch import symbolic
from fxvae.support.progress import announce
from fxvae.targets.cache_entry import LOCK_SECONDS, explaining_timeouts, is_intact, lock_of, writing
from fxvae.targets.cache_folder import KERNELS, cache_folders, compiling_in, lock
from fxvae.targets.schedule import codegen, gpu, silu
from fxvae.targets.schedule.kernel import Kernel, Launch
from fxvae.targets.whole_graph.inductor import inductor_settings

_SOURCE, _GUARDS = "kernel.py", "guards.py"
#: Inductor's settings that change how a kernel rounds. Only its own kernels can follow them.
_ROUNDING = ("emulate_", "eager_numerics.")

#: Takes one list: a launch's numbers, and then its tensors.
Compiled = Callable[[list[Any]], object]
#: One launch of a kernel. It takes the tensors, and runs on the current device and stream.
Launcher = Callable[..., object]


@dataclass(frozen=True)
class _Variant:
    accepts: Callable[[Sequence[int]], bool]
    run: Compiled


_loaded: dict[Path, _Variant] = {}


def kernels_for(launches: Sequence[Launch], settings: Mapping[str, Any]) -> list[Launcher]:
    """Return a launcher for each launch, with code whose guards accept that launch."""
    is_usual = not any(x for name, x in settings.items() if name.startswith(_ROUNDING))

    def find(key: str, launch: Launch, patience: float) -> Launcher:
        tiling = gpu.tiling_of(launch) if is_usual else None
        if tiling:
            return gpu.launcher(tiling)
        found = [_find(caches, key, piece, patience) for piece in launch.pieces]
        return found[0] if launch.kernel.device.type == "cpu" else in_turn(launch.kernel, found)

    with _compiling(settings) as caches:
        contexts = {device: _context(device) for device in {k.device for k, _ in launches}}
        keys = [f"{kernel!r}\n{contexts[kernel.device]}" for kernel, _ in launches]
        first = dict(zip(reversed(keys), reversed(launches), strict=True))
        # Ranks need the same kernels. Each skips those that another has begun, and so they share
        # the work.
        for number, (key, launch) in enumerate(first.items(), 1):
            announce(f"compiling kernel {number} of {len(first)}")
            with suppress(filelock.Timeout):
                find(key, launch, patience=0)
        return [find(*each, LOCK_SECONDS) for each in zip(keys, launches, strict=True)]


def in_turn(kernel: Kernel, pieces: Sequence[Launcher]) -> Launcher:
    """Run a GPU's launch on code of Inductor's, which takes one piece at a time.

    With several loops or results, that code may read an input after it has written an output. So it
    gets a copy of any input that an output lies over.
    """
    inputs, count = len(kernel.inputs), len(kernel.inputs) + len(kernel.outputs)
    reads_again = len(kernel.outputs) > 1 or any(loop.is_reduced for loop in kernel.loops)

    def launch(*tensors: torch.Tensor) -> None:
        for number, run in enumerate(pieces):
            own = list(tensors[number * count : (number + 1) * count])
            for place, x in enumerate(own[:inputs] if reads_again else ()):
                if any(x.data_ptr() == output.data_ptr() for output in own[inputs:]):
                    own[place] = x.new_empty_strided(x.shape, x.stride()).copy_(x)
            run(*own)

    return launch


def handwritten_kernel(parameters: Sequence[str], source: str) -> Compiled:
    """Return the function ``kernel`` of some C++, given the types of its parameters."""
    with _compiling({}) as caches:
        key = f"{digest([source])}\n{_context(torch.device('cpu'))}"
        write = partial(symbolic.around_cpp, parameters, source)
        return _open(caches, _entry(key, 0), key, write, LOCK_SECONDS).run


@contextmanager
def _compiling(settings: Mapping[str, Any]) -> Iterator[list[Path]]:
    """Apply the settings, and yield the cache folders."""
    settings = inductor_settings({**codegen.SETTINGS, **settings})
    with lock, symbolic.configured(settings), explaining_timeouts():
        yield cache_folders()


def _context(device: Any) -> str:
    """All that a kernel's code depends on, besides the kernel."""
    return digest([_generator(), symbolic.describe_target(device)])


@cache
def _generator() -> str:
    return digest(Path(module.__file__ or "").read_bytes() for module in (codegen, silu, symbolic))


def _entry(key: str, variant: int) -> Path:
    """Where a variant lies within a cache folder."""
    return Path(KERNELS, f"{digest([key])}.{variant}")


def _find(caches: Sequence[Path], key: str, launch: Launch, patience: float) -> Launcher:
    for number in count():
        entry = _entry(key, number)
        if (name := caches[0] / entry) not in _loaded:
            hints = launch.numbers if number else codegen.typical_numbers(launch.kernel)
            write = partial(codegen.generate, launch.kernel, list(hints))
            _loaded[name] = _open(caches, entry, key, write, patience)
        if _loaded[name].accepts(launch.numbers):
            break
    run, numbers = _loaded[name].run, launch.numbers
    return lambda *tensors: run([*numbers, *tensors])


def _open(
    caches: Sequence[Path],
    entry: Path,
    key: str,
    write: Callable[[], symbolic.GeneratedCode],
    patience: float,
) -> _Variant:
    """Load a variant. Unless a cache holds exactly what was written for it, write it anew."""
    folder = next((each / entry for each in caches if is_intact(each / entry, key)), None)
    with compiling_in(caches[-1]):
        if folder is None:
            with lock_of(folder := caches[-1] / entry, patience):
                if not is_intact(folder, key):
                    _store(folder, key, write())
        accepts = symbolic.load_guards((folder / _GUARDS).read_text("utf-8"))
        return _Variant(accepts, symbolic.load_code(folder / _SOURCE))


def _store(folder: Path, key: str, code: symbolic.GeneratedCode) -> None:
    with writing(folder, key):
        (folder / _SOURCE).write_text(symbolic.build_libraries(code.source, folder), "utf-8")
        (folder / _GUARDS).write_text(code.guards, "utf-8")
