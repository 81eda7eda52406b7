"""Finds the code of the manual's pages, and runs it."""

import re
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F

import fxvae

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def block(page, holding):
    """The page's one block of Python that has this text in it."""
    (found,) = (each for each in blocks(page) if holding in each)
    return found


def run_opening(page, changes=None):
    """Run the program that the page opens with, with some text replaced. Return its names."""
    program, names = blocks(page)[0], {}
    for old, new in (changes or {}).items():
        assert old in program
        program = program.replace(old, new)
    exec(program, names)
    return SimpleNamespace(**names)


def run(page, holding, **given):
    """Run a fragment, with the names that it takes for granted. Return those that it sets."""
    names = {"torch": torch, "dist": dist, "F": F, "fxvae": fxvae, **given}
    exec(block(page, holding), names)
    return SimpleNamespace(**names)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
