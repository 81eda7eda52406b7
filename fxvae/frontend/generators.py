"""Runs a generator under ``torch.compile``, one item at a time.

Dynamo traces no generator, but it compiles the functions that one calls, if the generator is
resumed from inside a compiled function.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

import torch


def resumed_by(
    run: Callable[[Callable[[], Any]], Any], generator: Generator[Any, Any, Any]
) -> Generator[Any, Any, Any]:
    """Yield the items of ``generator``, taking each step to the next one by ``run(step)``."""
    resume: Callable[[], Any] = partial(generator.send, None)
    with closing(generator):
        while True:
            item, end, autocast = run(partial(_step, resume))
            # A compiled function restores autocast as it returns, but a generator may yield from
            # inside such a block, and counts on it to be open still.
            for device_type, is_enabled in autocast.items():
                torch.set_autocast_enabled(device_type, is_enabled)
            if end is not None:
                return end.value
            try:
                resume = partial(generator.send, (yield item))
            except Exception as error:
                resume = partial(generator.throw, error)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _step(resume: Callable[[], Any]) -> tuple[Any, StopIteration | None, dict[str, bool]]:
    try:
        return resume(), None, _autocast()
    except StopIteration as end:
        return None, end, _autocast()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _autocast() -> dict[str, bool]:
    device_types = ("cpu", (torch.accelerator.current_accelerator() or torch.device("cpu")).type)
    return {device_type: torch.is_autocast_enabled(device_type) for device_type in device_types}
