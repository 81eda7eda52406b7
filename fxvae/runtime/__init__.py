"""Runs plans: on the ranks of a process group, on a controller's workers, or on simulated ranks.

``dispatch`` makes a call. It has ``sync`` check it against the other ranks, looks its
``executable`` up in the ``cache``, has ``loading`` make a missing one, and runs it. ``choosing``
gives a program what tuning has left in the ``records``. ``state`` and ``chunked`` carry shards from
one graph to the next. ``observation`` tells the user how a call was split, and ``progress`` how far
it has come.

May import ``report`` and the layers below it.
"""
