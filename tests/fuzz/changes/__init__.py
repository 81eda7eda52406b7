"""Generated models that are changed between calls, each compared with an eager twin.

`readings.py` and `settings.py` say what a model may read and how that may change. `generate.py`
draws a program from them, `compare.py` runs it, and `shrink.py` makes a failure small.
"""
