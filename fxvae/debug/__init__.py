"""The graph diff: it shows what sharding did to each node, and where a result goes wrong.

``ranks`` takes a call's graphs and chunks from its route, and plans each under each set of options.
``origins`` traces every stage of the pipeline back to the captured nodes. From that, ``nodes``
reports each node's rewrites and costs, and ``listings`` prints its code at each stage. ``numeric``
and ``definitions`` compare values with one device, and ``divergence`` locates an error.
``findings`` collects all this, and ``report`` shows it as text (``terminal``) or HTML (``page``).
The entry points are ``api`` for ``fxvae.diff``, and ``live`` for ``FXVAE_DEBUG_DIR``.

May import every layer but ``compat`` and ``cli``.
"""
