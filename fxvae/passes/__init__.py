"""The stages between a captured program and one rank's graph, each a plain function.

``algebra`` rewrites the program, ``propagate`` plans it, ``verify`` checks the plan, and ``emit``
writes out one rank. Imports ``rules`` and all that they import.
"""
