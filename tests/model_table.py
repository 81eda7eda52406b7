"""A pytest plugin that writes the table in docs/models.md from what the zoo's tests measure."""

from pathlib import Path

from tests.zoo import AUDIO, ZOO

#: The table ends the page. All above it is kept.
_HEAD = """\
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
        ).format(name=(ZOO | AUDIO)[measured["model"]].class_name, **measured)


def pytest_sessionfinish(session, exitstatus):
    if not exitstatus and not hasattr(session.config, "workerinput"):
        page = Path(session.config.rootpath, "docs", "models.md")
        text, _ = page.read_text().split(_HEAD)
        page.write_text(text + _HEAD + "".join(row for _, row in sorted(_rows.items())))
