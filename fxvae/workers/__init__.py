"""One process, the controller, runs the model's Python. Workers run the programs that it captures.

    controller → session → channel ═ a link to each ═ worker

The ``controller`` keeps a ``pool`` of workers: ``processes`` that it has started, or the other
ranks of a job, which it meets in a ``rendezvous``. A ``session`` gives them programs (``wire``) and
``weights``, and runs those. Requests and replies go over the links, and tensors over process groups
of their own (``group``). ``custom_ops`` gives the workers an op of the user's, and ``caller_ops``
keeps any other op in the controller. The ``queue`` orders the calls of several threads.

The user docs call a controller under torchrun the leader, and its workers followers.
May import ``runtime`` and the layers below it.
"""
