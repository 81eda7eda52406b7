"""Checks against the vendor's own front ends, with no NPU. Run them with ``make test-ascend``.

``unpack.py`` fetches the vendor's code, and puts ``runtime.c`` and ``engine.py`` in place of CANN.
Tensors can then be on "npu", and fxvae's public API runs unpatched, though no kernel computes.
"""
