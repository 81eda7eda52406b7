"""All that tames Dynamo and looks into a model.

``methods`` wraps a method such as ``decode``, and ``controlled`` one that a single process calls.
A call is either traced (``traces``, ``backend``, ``compiled_function``) or replayed from a short
clip (``replay``, ``stream``, ``clips``, under a ``guard``). ``audit`` warns of what was not split.

May import ``workers`` and the layers below it. The partitioner never imports this folder.
"""
