"""One report for all parts, also if they ran as separate commands."""

import json

_CHECKS = "Part", "What", "Result", "Error", "Allowed", "Work share"
_TIMES = "Part", "What", "First call", "Later calls", "Eager", "Faster than eager"
_NOTES = """\
Errors are relative to the largest value, with TF32 off. The parts bench-* and winograd-* compare
with eager in the same dtype, and all others with eager in float32. The work share is the busiest
rank's multiply-adds, in even shares of one device's.

Times are medians, with the least and the most. The first call includes compiling. A share is one
rank's graph with its collectives on a group of one, so it leaves out links and waiting: it is a
bound on what that many devices can reach, and no measurement of them.
"""


def is_right(row):
    """Whether a row of a trial has the right values, and split its work if it should."""
    return row["error"] <= row["allowed"] and row.get("share", 0) <= row.get("allowed share", 0)


class Report:
    """``results.json`` holds the outcomes for one machine, and ``report.md`` shows them."""

    def __init__(self, folder, machine, parts):
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self._data = folder / "report.md", folder / "results.json"
        self._machine, self._parts = machine, parts
        earlier = json.loads(self._data.read_text()) if self._data.exists() else {}
        self._outcomes = earlier["outcomes"] if earlier.get("machine") == machine else {}

    def record(self, part, outcome):
        self._outcomes[part] = outcome
        data = {"machine": self._machine, "outcomes": self._outcomes}
        self._data.write_text(json.dumps(data, indent=1))
        self.path.write_text(str(self), "utf-8")

    def has_failed(self, part):
        outcome = self._outcomes[part]
        return "failure" in outcome or not all(map(is_right, outcome["value"]))

    def __str__(self):
        done = {part: self._outcomes[part] for part in self._parts if part in self._outcomes}
        rows = [(part, row) for part, outcome in done.items() for row in outcome.get("value", ())]
        failed = list(filter(self.has_failed, done))
        summary = f"{len(done) - len(failed)} of {len(self._parts)} parts hold."
        if failed:
            summary += f" FAILED: {', '.join(failed)}."
        if waiting := [part for part in self._parts if part not in done]:
            summary += f" Not run: {', '.join(waiting)}."
        took = ", ".join(f"{part} {outcome['seconds']:.0f} s" for part, outcome in done.items())
        sections = [
            "# fxvae on one device",
            "\n".join(f"- {label}: {text}" for label, text in self._machine.items()),
            summary,
            _table(_CHECKS, [_check(part, row) for part, row in rows]),
            _table(_TIMES, [_time(part, row) for part, row in rows if "times" in row]),
            *(
                f"## {part}\n\n```\n{outcome['failure'].strip()}\n```"
                for part, outcome in done.items()
                if "failure" in outcome
            ),
            f"The parts took: {took}.",
            _NOTES,
        ]
        return "\n\n".join(filter(None, sections))


def _check(part, row):
    share = f"{row['share']:.2f} (at most {row['allowed share']})" if "share" in row else ""
    verdict = "right" if is_right(row) else "WRONG"
    return part, row["what"], verdict, f"{row['error']:.1e}", f"{row['allowed']:.1e}", share


def _time(part, row):
    times, eager = row["times"], row["eager times"]
    speedup = f"{eager['median'] / times['median']:.2f}x"
    first = f"{row['first call']:.0f} s"
    return (
        part,
        row["what"].rpartition(": ")[2],
        first,
        _milliseconds(times),
        _milliseconds(eager),
        speedup,
    )


def _milliseconds(times):
    median, least, most = (1000 * times[key] for key in ("median", "least", "most"))
    return f"{median:.2f} ms ({least:.2f} to {most:.2f})"


def _table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows] if rows else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
