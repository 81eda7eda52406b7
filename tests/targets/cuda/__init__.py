"""The CUDA path with no GPU: `make test-cuda`. docs/architecture.md says what that proves."""
