"""``parallelize``, and what it needs to know of pipelines, hooks, launchers and model code.

May import ``runtime`` and the layers below it. The partitioner never imports this folder.
"""
