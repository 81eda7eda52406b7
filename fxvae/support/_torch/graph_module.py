"""An FX module that generates its Python only if it runs, and leaves nothing behind."""

from __future__ import annotations

import linecache
import weakref
from typing import Any

from torch import fx

from fxvae.support._torch import explaining_missing_names

with explaining_missing_names():
    from torch.fx._lazy_graph_module import _LazyGraphModule
    from torch.fx.graph_module import _loader


class CollectableModule(_LazyGraphModule):
    """Generates its source on first use, as most graphs are only rewritten or scheduled.

    FX keeps all source that it generates for ever, for tracebacks. This frees its own.
    """

    def _real_recompile(self) -> Any:
        generated = super()._real_recompile()
        code = type(self).forward.__code__
        weakref.finalize(code, _forget_source, code.co_filename).atexit = False
        return generated


def with_code(module: fx.GraphModule) -> fx.GraphModule:
    """Generate a module's source now, so that ``module.forward`` is that code and no wrapper."""
    _LazyGraphModule.force_recompile(module)
    return module


def _forget_source(filename: str) -> None:
    _loader.eval_cache.pop(filename, None)
    linecache.cache.pop(filename, None)
