"""The public functions that need no process group."""
