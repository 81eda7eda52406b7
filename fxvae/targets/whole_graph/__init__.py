"""Targets that compile a graph at fixed sizes."""
