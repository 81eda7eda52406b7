"""``fxvae bench``. Most tests keep the contenders in this process, as a new one takes seconds."""

import ast
import json
import os
import shlex
import signal
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from fxvae import parallelize
from fxvae.cli import main
from fxvae.cli.commands.bench import _python
from fxvae.cli.contest import report, turns
from fxvae.cli.contest.contender import Contender, Task
from fxvae.cli.contest.memory import Gauge
from fxvae.cli.io.artifacts import Exported
from fxvae.cli.launch.comparison import full_float32
from fxvae.cli.launch.launcher import ProcessError, launched
from fxvae.cli.models.loading import locate
from fxvae.runtime import choosing
from fxvae.runtime.records import read_records
from tests.smallest import SMALLEST

CPU = torch.device("cpu")


@dataclass
class Here:
    """Stands in for the processes of all contenders."""

    #: Gets a contender's name and the answer of a method, and returns the answer or raises.
    meddle: object = lambda name, method, answer: answer
    #: The kinds of contender that fail to load.
    absent: tuple = ()
    calls: list = field(default_factory=list)
    running: list = field(default_factory=list)

    @contextmanager
    def launched(self, runner, devices, timeout):
        here, (name, kind) = self, (runner._contender.name, runner._contender.kind)

        class Processes:
            def ask(self, method, *args):
                self.asked = method, args

            def answer(self, *_):
                method, args = self.asked
                if kind in here.absent:
                    raise ProcessError("It is not here.")
                here.calls.append((name, method))
                return here.meddle(name, method, getattr(runner, method)(*args))

        self.running.append(name)
        yield Processes()
        self.running.remove(name)
        runner._lasting.close()  # A process takes its settings along when it ends.


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(turns, "launched", (here := Here()).launched)
    monkeypatch.setattr(turns, "_ENOUGH_SECONDS", 1e-9)
    with torch.enable_grad(), full_float32(CPU):
        yield here


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has tiles of 16 pixels."""
    vae = SMALLEST["sd"].build()
    vae.register_to_config(sample_size=16)
    vae.save_pretrained(folder := tmp_path_factory.mktemp("vae"))
    return str(folder)


def contest(model, *contenders, dtype=torch.float32):
    source = locate(model)
    latent = torch.randn(1, source.architecture.config["latent_channels"], 12, 12)
    rows = turns.Contest(Task(source, dtype, "decode", latent), 60, lambda *_: None).run(
        [Contender(name, "tiling" if name == "tiles" else "eager", [CPU]) for name in contenders]
    )
    return {row.contender.name: row for row in rows}


def shifting(shifted):
    def meddle(name, method, answer):
        if (name, method) == (shifted, "turn") and answer[1] is not None:
            return answer[0], answer[1].roll(1, -1)
        return answer

    return meddle


def rows_in(path):
    return {row["name"]: row for row in json.loads(Path(path).read_text())["rows"]}


def test_default_options_and_a_contender_that_fails(fxvae, here, model):
    here.absent = ("compile",)
    out = fxvae(f"bench -m {model} --size 32x32 -n 1 --device cpu --json a.json").stdout
    rows = rows_in("a.json")
    assert {name: row["result"] for name, row in rows.items()} == {
        "eager": "reference",
        "its own tiling": "approximate",
        "torch.compile": "failed",
        "fxvae, 1 rank": "exact",
        "fxvae, lowest limit": "exact",
    }
    assert rows["its own tiling"]["error"] > 1e-3 > rows["fxvae, lowest limit"]["error"] > 0
    assert rows["fxvae, 1 rank"]["first_wait"] > rows["fxvae, 1 rank"]["warm"] > 0
    assert "- torch.compile: It is not here." in out
    assert out.splitlines()[-1].strip() == json.loads(Path("a.json").read_text())["python"]


def test_a_wrong_result_fails_the_command_and_is_not_recommended(here, saved):
    def meddle(name, method, answer):
        answer = shifting("fxvae, 1 rank")(name, method, answer)
        return (1e-9, answer[1]) if (name, method) == ("fxvae, 1 rank", "turn") else answer

    here.absent, here.meddle = ("compile", "tiling"), meddle
    line = f"bench -m {saved('tiny')} --encode --size 16x16 -n 1 --compiler eager --json a.json"
    result = CliRunner().invoke(main, shlex.split(line))
    assert result.exit_code == 1
    assert rows_in("a.json")["fxvae, 1 rank"]["result"] == "wrong"
    assert json.loads(Path("a.json").read_text())["fastest"] != "fxvae, 1 rank"


@pytest.mark.exhaustive
def test_what_is_tuned_serves_the_line_of_python(fxvae, here, model, monkeypatch):
    monkeypatch.setenv("FXVAE_TUNING_DIR", str(Path("tuning").resolve()))
    here.absent = ("compile", "tiling")
    out = fxvae(f"bench -m {model} --size 32x32 -n 1 --compiler eager --tune --json a.json").stdout
    assert rows_in("a.json")["fxvae, 1 rank, tuned"]["result"] == "exact"
    assert "untuned" in out
    vae = locate(model).load(torch.float32, CPU)
    with parallelize(vae, compiler="eager") as handle, torch.no_grad():
        vae.decode(torch.randn(1, vae.config.latent_channels, 16, 16))
        (planned,) = handle.explanation._partitions
    (record,) = read_records(CPU, 1).calls
    assert choosing._key(planned.captured, planned.options) in record.programs


def test_contenders_take_turns_once_all_are_warm(here, model):
    contest(model, "a", "b")
    methods = ["load", "first_call", "turn", "turn", "finish"]
    assert here.calls == [(name, method) for method in methods for name in "ab"]


@pytest.mark.parametrize(("most", "verdict"), [(1, "reference"), (0, "FAILED")])
def test_a_contender_that_lacks_memory_beside_others_runs_alone(most, verdict, here, model):
    def meddle(name, method, answer):
        if (name, method) == ("large", "turn") and len(here.running) > most:
            raise ProcessError("Out of memory.", lacks_memory=True)
        return answer

    here.meddle = meddle
    rows = contest(model, "large", "tiles", "small")
    assert rows["large"].verdict == verdict
    assert rows["small"].verdict == ("exact" if most else "reference")
    assert rows["tiles"].psnr > 0
    assert ("out of memory" in report.table([*rows.values()])) == (not most)


def test_half_precision_is_judged_by_the_models_own_rounding(here, model):
    here.meddle = shifting("shifted")
    rows = contest(model, "eager", "shifted", dtype=torch.bfloat16)
    assert rows["shifted"].verdict == "WRONG"
    assert rows["shifted"].limit > 2 * torch.finfo(torch.bfloat16).eps


def test_a_users_text_stays_text_in_the_line_of_python():
    text = 'a\'); print("b")\n# \\'
    artifact = Exported(text, None, Path(text), None, {})
    task = Task(artifact, torch.float32, "decode", torch.empty(0))
    for kind, options in ("artifact", {}), ("fxvae", {"compiler_options": {"key": text}}):
        line = _python(task, Contender("", kind, [CPU], options))
        (statement,) = ast.parse(line).body
        assert text in [x.value for x in ast.walk(statement) if isinstance(x, ast.Constant)]
        assert "\n" not in line


def test_the_gauge_sees_a_peak_that_has_passed_and_what_is_kept():
    gauge, size = Gauge(CPU), 2**27
    with gauge.watching():
        passing, kept = (torch.ones(size, dtype=torch.uint8) for _ in range(2))
        deadline = time.monotonic() + 60
        while gauge.peak < 1.8 * size and time.monotonic() < deadline:
            time.sleep(0.01)
        del passing
    assert gauge.peak == pytest.approx(2 * size, rel=0.2)
    assert gauge.release() == pytest.approx(kept.nbytes, rel=0.2)


@pytest.mark.parametrize(
    ("method", "args", "said", "lacks_memory"),
    [
        pytest.param("hang", (), "No answer in 0.1 s", False, marks=pytest.mark.exhaustive),
        pytest.param("allocate", (2**60,), "Out of memory", True, marks=pytest.mark.exhaustive),
        ("kill", (signal.SIGKILL,), "was ended by SIGKILL", True),
    ],
)
def test_a_process_that_hangs_raises_or_dies_is_ended(method, args, said, lacks_memory):
    actions = SimpleNamespace(
        pid=os.getpid, hang=signal.pause, allocate=torch.empty, kill=signal.raise_signal
    )
    with launched(actions, [CPU], 60) as processes:
        processes.ask("pid")
        pid = processes.answer(300)
        processes.ask(method, *args)
        with pytest.raises(ProcessError, match=said) as caught:
            processes.answer(0.1 if method == "hang" else 300)
    assert caught.value.lacks_memory == lacks_memory
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize(
    ("flags", "said"),
    [("--json gone/a.json", "no folder"), ("--size 33x32", "no multiple"), ("-n 999", "past")],
)
def test_bad_input_is_refused_before_any_process_starts(flags, said, refused, here, model):
    assert said in refused(f"bench -m {model} {flags}")
    assert not here.calls


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_every_contender_in_processes_of_its_own(fxvae, model):
    fxvae(f"export -m {model} --size 32x32 --ranks 2 --compiler eager -o artifact")
    fxvae("bench -m artifact --json a.json")
    results = [row["result"] for row in rows_in("a.json").values()]
    assert results == ["reference", "approximate", *["exact"] * 5]
