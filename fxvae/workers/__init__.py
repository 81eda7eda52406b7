"""One rank, the leader, makes the calls, and the others follow.

    caller's threads → leader's queue → ``team`` ═ a ``link`` to each ═ ``follower`` → ``part``

The leader takes one request at a time. It first sends what has changed on its model (``mirror``),
then the arguments (``wire``) and the modes of the calling thread (``modes``). Each rank then makes
the same split call, on a process group of their own (``group``), and replies.

The followers are ranks of a job (``meeting``), or processes that the leader starts (``workers``).
"""
