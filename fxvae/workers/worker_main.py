"""The program of a worker. It watches its parent before it spends seconds on importing torch."""

from __future__ import annotations

import json
import os
import pkgutil
import shutil
import signal
import sys
import threading
import time


def main() -> None:
    settings = json.loads(sys.argv.pop())
    parent, folder = settings.pop("parent"), settings["folder"]
    threading.Thread(target=_end_with, args=[parent, folder], daemon=True).start()
    pkgutil.resolve_name(settings.pop("function"))(**settings)
    _end(folder)


def _end_with(parent: int, folder: str) -> None:
    """End this process however its parent dies."""
    while os.getppid() == parent:
        time.sleep(0.2)
    _end(folder)


def _end(folder: str) -> None:
    """Remove the folder that a dead parent has left, and end with any compiler that is running."""
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
