"""Starts or joins the ranks of a command, and runs its job on them."""
