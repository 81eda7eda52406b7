"""Shards a program: decides what each rank computes and exchanges, and checks the plan."""

from fxvae.partition import rules  # noqa: F401  Importing the rules registers them.
