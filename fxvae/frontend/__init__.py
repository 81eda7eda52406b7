"""All that tames Dynamo and looks into a model.

Every call of a method takes the one ``route``, on which it is either traced (``traces``,
``backend``, and ``deferral`` past harmless graph breaks) or replayed from a short clip (``replay``,
``stream``, ``clips``, under a ``guard``, in chunks of a ``chunk_size``). Its graphs and chunks go
to ``ranks``: real ones
(``compiled_function``), or those that this process only plans for (``offline``) or simulates
(``simulation``). ``methods`` wraps a method such as ``decode``, and ``controlled`` one that a
single process calls. ``frames`` hands out a clip as it is made. ``audit`` warns of unsplit code.

May import ``workers`` and the layers below it. The partitioner never imports this folder.
"""
