"""Clocks that a test sets, so that its verdicts do not depend on the machine."""

from contextlib import contextmanager
from unittest import mock

from fxvae.tuning import layers, tuner
from fxvae.tuning.trials import Trial

FIGURES = {"multiply_adds_per_second": 7e10}


@contextmanager
def favouring(form=None, **favoured):
    """Each of these choices halves a call's time, and so does this form for a layer's."""

    def seconds(trial):
        has_form = form in trial.choices.forms.values()
        wins = sum(getattr(trial.choices, name) == value for name, value in favoured.items())
        return 0.5 ** (wins + has_form)

    def rates(kind, forms, *others, timed=layers._rates):
        passed = timed(kind, forms, *others) if form else forms
        return {each: 2e9 if each == form else 1e9 for each in passed}

    with (
        mock.patch.object(Trial, "seconds", seconds),
        mock.patch.object(layers, "_rates", rates),
        mock.patch.object(tuner.Tuner, "_measure_figures", return_value=FIGURES),
    ):
        yield
