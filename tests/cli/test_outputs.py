"""A command that fails or is stopped leaves every file as it was, and nothing of its own."""

import logging
import multiprocessing
import os
import shlex
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch

from fxvae.aot import export
from fxvae.cli import main, outputs
from fxvae.cli.io import latents, media_out
from fxvae.cli.launch.job import Job
from fxvae.debug.report import Diff
from fxvae.errors import InputError
from fxvae.support.scratch import scratch_folder
from tests.zoo import ZOO

SERIES = outputs.numbered(Path("a.png"), 3)
#: The exit status that each signal gives. A negative one says that the signal ended the process.
STATUS = {signal.SIGINT: 130, signal.SIGTERM: -signal.SIGTERM, signal.SIGHUP: -signal.SIGHUP}


def everything():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def forked(function, *arguments):
    """Start a process that a signal may end. A fork has torch imported already."""

    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        # The command does this through a variable, which diffusers reads only as it is imported.
        logging.getLogger("diffusers").setLevel(logging.CRITICAL)
        function(*arguments)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    return child


def status_of(child):
    child.join(300)
    child.kill()
    return child.exitcode


def write_series():
    with outputs.staged(SERIES) as temporaries:
        for temporary in temporaries:
            temporary.write_text("new")


@pytest.mark.parametrize("failing", range(4))
def test_a_series_is_replaced_whole_or_not_at_all(failing, monkeypatch):
    SERIES[0].write_text("old 0"), SERIES[2].write_text("old 2")
    before, renames = everything(), iter(range(100))

    def failing_once(rename):
        def attempt(path, target):
            if next(renames) == failing:
                raise PermissionError(1, "Operation not permitted")
            return rename(path, target)

        return attempt

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, failing_once(getattr(Path, name)))
    with pytest.raises(InputError, match=r"Cannot write a-000\d\.png: Operation not permitted"):
        write_series()
    assert everything() == before
    write_series()
    assert everything() == {str(path): b"new" for path in SERIES}


def test_each_file_of_a_series_is_checked_before_the_work(refused, saved, monkeypatch):
    monkeypatch.delattr("fxvae.cli.launch.ranks.Ranks.run")
    torch.save(ZOO["tiny"].latent(2, 2, batch=2), "b-0001.png")
    SERIES[0].write_text("old"), SERIES[1].mkdir()
    command = f"decode b-0001.png -m {saved('tiny')}"
    assert "a-0001.png: it exists, and is not a file" in refused(f"{command} -o a.png")
    assert "b-0001.png: this command reads it" in refused(f"{command} -o b.png")
    with pytest.raises(InputError, match="not a file"):
        write_series()
    assert SERIES[0].read_text() == "old"


def test_a_signal_between_two_renames_waits_for_the_last(monkeypatch):
    rename = Path.rename
    monkeypatch.setattr(
        Path, "rename", lambda *a: signal.raise_signal(signal.SIGTERM) or rename(*a)
    )
    assert status_of(forked(write_series)) == -signal.SIGTERM
    assert everything() == {str(path): b"new" for path in SERIES}


def test_diff_writes_both_of_its_files_or_neither(refused, saved, monkeypatch):
    def fill_the_disk(_):
        raise OSError(28, "No space left on device")

    Path("a.html").write_text("old")
    monkeypatch.setattr(Diff, "to_json", fill_the_disk)
    assert "No space" in refused(
        f"diff -m {saved('tiny')} --size 16x16 --html a.html --json a.json"
    )
    assert everything() == {"a.html": b"old"}


@pytest.mark.usefixtures("unsplit")
@pytest.mark.parametrize(
    ("line", "owner", "step", "number"),
    [
        ("decode -o a.png", media_out, "_write_image", signal.SIGTERM),
        ("decode -o a.png", media_out, "_write_image", signal.SIGINT),
        ("encode -o a.pt", latents, "write_tensor", signal.SIGHUP),
        ("export -o new/artifact", export, "trace", signal.SIGTERM),
        ("export -o new/artifact", export, "trace", signal.SIGINT),
        ("diff --html a.html --json a.json", Diff, "to_json", signal.SIGTERM),
    ],
)
def test_a_signal_while_writing_leaves_nothing(line, owner, step, number, saved, monkeypatch):
    for name in ("a.png", "a.pt", "a.html"):
        Path(name).write_text("old")
    before = everything()

    def stop(*_):
        assert list(Path().glob(".fxvae-*"))
        signal.raise_signal(number)

    monkeypatch.setattr(owner, step, stop)
    arguments = shlex.split(f"{line} -m {saved('tiny')} --size 16x16 --device cpu")
    assert status_of(forked(main, arguments)) == STATUS[number]
    assert everything() == before


@pytest.mark.parametrize("all_call", [False, True])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_ranks_too(number, all_call, saved, monkeypatch, capfd):
    """SIGKILL goes to a rank that the command has started, and the others to the command."""
    Path("a.png").write_text("old"), Path("tmp").mkdir()
    before = everything()
    line = f"decode -m {saved('tiny')} --size 16x16 -o a.png --devices cpu,cpu --compiler eager"
    monkeypatch.setattr(tempfile, "tempdir", str(Path("tmp").resolve()))
    monkeypatch.setattr(Job, "needs_all_to_call", lambda *_: all_call)
    child = forked(main, shlex.split(line))

    def ranks():
        children = psutil.Process(child.pid).children()
        return [each for each in children if "worker_main" in " ".join(each.cmdline())]

    deadline = time.monotonic() + 300
    while len(started := ranks()) <= all_call and child.is_alive() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert started
    assert list(Path("tmp").glob("fxvae-*"))
    os.kill(started[0].pid if number == signal.SIGKILL else child.pid, number)
    assert status_of(child) == STATUS.get(number, 1)
    assert not psutil.wait_procs(started, 60)[1]
    assert everything() == before
    if number == signal.SIGKILL:
        error, *others = (row for row in capfd.readouterr().err.splitlines() if row[-4:] != " ...")
        assert not others, error
        assert error.endswith("was ended by SIGKILL. The system may be out of memory.")


def test_a_program_keeps_its_own_handler():
    heard = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        with scratch_folder("a", Path()) as folder:
            signal.raise_signal(signal.SIGTERM)
            assert folder.is_dir()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert heard == [signal.SIGTERM]


def test_a_forked_child_does_not_remove_its_parents_folder():
    with scratch_folder("a", Path()) as folder:
        assert status_of(forked(signal.raise_signal, signal.SIGTERM)) == -signal.SIGTERM
        assert folder.is_dir()
