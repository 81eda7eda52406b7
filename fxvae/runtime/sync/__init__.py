"""Keeps the ranks of a call in step, so that all return or all raise."""
