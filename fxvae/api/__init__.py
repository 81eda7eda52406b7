"""``explain``, ``simulate`` and ``register_rule``: public functions that need no process group.

May import ``runtime`` and the layers below it.
"""
