"""The serving frameworks' own code on CPU ranks. Only `make test-upstream` runs these files."""
