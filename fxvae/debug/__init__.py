"""The graph diff: what was done to each node of a model, and where a result goes wrong.

``nodes`` joins the stages of the pipeline by origin, ``listings`` spells each stage as code, and
``numeric`` checks the ranks against the original. ``report`` holds all that, and ``terminal`` and
``page`` show it. ``api`` and ``live`` are the two ways in. May import all of fxvae but ``cli``.
"""
