"""The CUDA path on a machine with no GPU: `make test-cuda`. docs/gpu.md says what that proves."""
