"""Checks against the vendor's own front ends, with no NPU. Run them with ``make test-ascend``.

``unpack.py`` fetches the vendor's code, and ``standin.py`` replaces the little that needs a device.
"""
