"""Benchmarks, driven by pytest-benchmark. docs/benchmarks.md has the method and the figures."""
