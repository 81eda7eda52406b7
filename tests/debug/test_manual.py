"""The manual's examples of the diff show what it prints."""

import re
import shlex

from click.testing import CliRunner

from fxvae.cli import main
from tests.manual.pages import PAGES, blocks


def test_the_entry_of_a_node():
    (command,) = (each for each in blocks("debugging.md", "sh") if "--module" in each)
    (entry,) = blocks("debugging.md", "diff")
    printed = CliRunner().invoke(main, shlex.split(command)[1:]).stdout
    line_number = re.compile(r"\.py:\d+")  # It depends on the release of diffusers.
    assert line_number.sub("", entry) in line_number.sub("", printed)


def test_the_report_of_a_divergence(faulty):
    _, findings = str(faulty.divergence).split("\n", 1)  # The first line names our own model.
    assert findings in PAGES["debugging.md"]
