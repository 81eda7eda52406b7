"""The program of a worker. It watches its parent before it spends seconds on importing torch."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time


def main() -> None:
    settings = json.loads(sys.argv.pop())
    threading.Thread(target=_end_with, args=[settings.pop("parent")], daemon=True).start()
    from fxvae.serving.worker import work

    work(**settings)


def _end_with(parent: int) -> None:
    """End this process, and the compilers that it has started, however its parent dies."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
