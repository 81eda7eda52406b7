"""A pytest plugin that writes docs/models.md from what the zoo's tests measure: `make models`."""

from pathlib import Path

from tests.zoo import ZOO

_PAGE = """\
# Models

`make models` writes this page. Each row is a tiny configuration with random weights from
`tests/zoo.py` that keeps every kind of layer of the released model. It ran in float32 with default
options on simulated ranks, at a latent of about 13×11. No model has an adapter.

Error is the largest difference from one device, relative to the largest value. Work is the busiest
rank's multiply-adds in even shares: 13×11 does not divide evenly, so it stays above 1.

| Case | diffusers class | Call | Ranks | Error | Work | Collectives | Not split |
|---|---|---|---|---|---|---|---|
"""
_rows = {}


def pytest_runtest_logreport(report):
    measured = dict(report.user_properties)
    if report.when == "call" and report.passed and "model" in measured:
        _rows[measured["model"], measured["method"]] = (
            "| {model} | `{name}` | {method} | {ranks} | {error:.0e} | {work:.2f} | {collectives} "
            "| {unsplit} |\n"
        ).format(name=ZOO[measured["model"]].class_name, **measured)


def pytest_sessionfinish(session, exitstatus):
    if not exitstatus and not hasattr(session.config, "workerinput"):
        page = _PAGE + "".join(row for _, row in sorted(_rows.items()))
        Path(session.config.rootpath, "docs", "models.md").write_text(page)
