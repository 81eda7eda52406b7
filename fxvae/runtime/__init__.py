"""Running plans: on the ranks of a process group, or on simulated ranks in one process.

``driver`` plans Dynamo's graphs and hands them to ``caller``, which makes one call together with
the other ranks. ``agreement`` keeps them in step, over the ``board`` in the group's store.
``values``, ``reads`` and ``order`` tell whether they hold the same request, and ``plans`` bounds
what a process keeps.
Imports ``pipeline`` and all below it.
"""
