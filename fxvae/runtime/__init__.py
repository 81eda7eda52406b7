"""Running plans: on the ranks of a process group, or on simulated ranks in one process.

Imports ``pipeline`` and all below it.
"""
