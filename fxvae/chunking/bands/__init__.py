"""Rewrites a program as a script of small programs, which needs less memory.

A band is a chunk along rows, or along any other dim. ``rows`` says which rows of its operands an op
reads, with the windows of ``sliding``, and ``axis`` follows one dim through a program. ``segments``
chooses which stretches run in bands, and which tensors between them are kept. ``sweep`` writes one
loop over the bands, and ``norms`` the statistics that such a loop gathers. ``writing`` puts the
loops together, of programs that ``steps`` builds, into the data that ``script`` defines.
``regions`` takes a strip of a clip through all of its chunks.
"""
