"""The records on disk: which are taken, and which are ignored."""

import json
from unittest import mock

import pytest
import torch

from fxvae.geometry.grid import Grid
from fxvae.options.choices import Choices
from fxvae.runtime import records
from fxvae.runtime.records import Records, TunedCall, add_record, read_records
from tests.models.decoder import our_warnings

CPU = torch.device("cpu")
CHOICES = Choices(
    Grid(1, 2), False, "halo", forms={"a": (4, 4), "b": (2, 2)}, figures={"latency": 1e-3}
)


@pytest.fixture
def file():
    return add_record(CPU, 2, TunedCall(frozenset(["decoder"]), CHOICES), ["a"])


def test_a_program_gets_its_own_choices_and_any_other_the_general_ones(file):
    add_record(CPU, 2, TunedCall(frozenset(["encoder"]), Choices(forms={"a": (1, 1)})), ["a"])
    found = read_records(CPU, 2)
    assert found.choices_for("decoder") == CHOICES
    general = Choices(strided_conv="halo", forms={"a": (1, 1)}, figures=CHOICES.figures)
    assert found.choices_for("another") == general


def test_records_lie_beside_the_kernels(monkeypatch, tmp_path):
    monkeypatch.delenv("FXVAE_TUNING_DIR")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    file = add_record(CPU, 1, TunedCall(frozenset(["decoder"]), Choices(passes=2)), [])
    assert file.parent == tmp_path / "fxvae" / "tuning"
    assert read_records(CPU, 1).choices_for("decoder").passes == 2


@pytest.mark.parametrize(
    "change",
    [
        mock.patch.object(torch, "__version__", "2.99"),
        mock.patch.object(records, "_source_digest", return_value="another release"),
        mock.patch.object(records, "_processor", return_value="another processor"),
        mock.patch.object(records, "threads_each", return_value=99),
    ],
)
def test_a_stale_or_foreign_record_is_ignored_even_under_the_right_name(file, change):
    assert read_records(CPU, 4) == Records()
    with change, our_warnings() as said:
        assert read_records(CPU, 2) == Records()
        file.rename(records._file(file.parent, records._context(CPU, 2)))
        assert read_records(CPU, 2) == Records()
    assert len(said) == 1


def resealed(text, **changes):
    stored = json.loads(text)
    stored["records"]["general"] |= changes
    return json.dumps(stored | {"digest": records._checksum(stored["context"], stored["records"])})


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-40],
        lambda text: text.replace("false", "true"),
        lambda _: "[]",
        lambda _: "[" * 100_000,
        lambda text: resealed(text, grid=[0, 2]),
        lambda text: resealed(text, figures={"speed": 1}),
        lambda text: resealed(text, compiler="os.system"),
    ],
)
def test_a_damaged_record_is_ignored_with_a_warning_and_tuning_replaces_it(file, damage):
    file.write_text(damage(file.read_text()))
    with our_warnings() as said:
        assert read_records(CPU, 2) == Records()
        add_record(CPU, 2, TunedCall(frozenset(["decoder"]), CHOICES), [])
    assert len(said) == 1
    assert read_records(CPU, 2).choices_for("decoder") == CHOICES


def test_a_record_that_others_can_change_is_ignored(file):
    file.chmod(0o666)
    with our_warnings() as said:
        assert read_records(CPU, 2) == Records()
    assert "another user" in said[0]
