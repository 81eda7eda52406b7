import time

import psutil


def workers_of(process=None):
    children = psutil.Process(process).children()
    return [p for p in children if is_running(p) and "fxvae.workers" in " ".join(p.cmdline())]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_end(processes):
    assert processes
    deadline = time.monotonic() + 10
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline, "a worker is left"
        time.sleep(0.05)
