"""The sharding rules, one file for each family of ops. docs/architecture.md says how to add one.

A rule states the layout of its result, and the region of each operand that each rank needs. It
never emits a collective. Rules may import each other, ``strategies/``, the machinery of
``partition`` and the layers below it. Every module here is imported, so a new file needs no other
change.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
