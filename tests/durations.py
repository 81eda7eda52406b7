"""A pytest plugin that prints a run's slowest files and tests.

It appends the seconds of all to build/durations.txt, which ``.ci/run`` starts afresh.
"""

from collections import Counter

SHOWN = 10

_seconds = Counter()


def pytest_runtest_logreport(report):
    _seconds[report.nodeid] += report.duration


def pytest_terminal_summary(terminalreporter, config):
    if hasattr(config, "workerinput"):
        return
    path = config.rootpath / "build" / "durations.txt"
    files = Counter()
    for test, seconds in _seconds.items():
        files[test.partition("::")[0]] += seconds
    terminalreporter.section(f"{_seconds.total():.0f} s in tests. The slowest files and tests")
    for line in _lines([*files.most_common(SHOWN), *_seconds.most_common(SHOWN)]):
        terminalreporter.write(line)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.writelines(_lines([*files.most_common(), *_seconds.most_common()]))


def _lines(entries):
    return [f"{seconds:7.2f} {name}\n" for name, seconds in entries]
