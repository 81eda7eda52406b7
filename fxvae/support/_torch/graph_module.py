"""An FX module that leaves nothing behind."""

from __future__ import annotations

import linecache
import weakref
from typing import Any

from torch import fx

from fxvae.support._torch import explaining_missing_names

with explaining_missing_names():
    from torch.fx.graph_module import _loader


class CollectableModule(fx.GraphModule):
    """FX keeps all source that it generates for ever, for tracebacks. This frees its own."""

    def recompile(self) -> Any:
        generated = super().recompile()
        code = type(self).forward.__code__
        weakref.finalize(code, _forget_source, code.co_filename).atexit = False
        return generated


def _forget_source(filename: str) -> None:
    _loader.eval_cache.pop(filename, None)
    linecache.cache.pop(filename, None)
