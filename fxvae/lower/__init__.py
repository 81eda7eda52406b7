"""Turns a plan into one rank's FX graph, fits that in memory, and prepares it for a compiler.

The backward graph is derived here too. May import ``optimize`` and the layers below it.
"""
