"""The docs show what the code does, and name files that exist."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F

from fxvae.driver.plan import lower_rank, partition
from fxvae.options import OPTIONS, Options
from tests.listing import graph_text, module_text, plan_text
from tests.splitting import skip, visit_graphs

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def test_the_walk_through_one_convolution_shows_the_real_text():
    stages = []

    def layer(x, w):
        return F.conv2d(F.silu(x), w, padding=1)

    def visit(dynamo_graph, values):
        options = Options.for_ranks({"grid": (2, 1), "output": "local"}, 2)
        planned = partition(dynamo_graph, values, 2, options)
        stages.append(dynamo_graph.module.code.strip())
        stages.append(graph_text(planned.captured.graph))
        stages.append(plan_text(planned.plan))
        stages.append(module_text(lower_rank(planned, 0, "group")))
        return skip(planned, dynamo_graph, values)

    weight = torch.nn.Parameter(torch.zeros(4, 4, 3, 3))
    visit_graphs(layer, [torch.zeros(1, 4, 8, 6), weight], visit)
    assert re.findall(r"```text\n(.*?)\n```", PAGES["architecture.md"], re.DOTALL) == stages


def test_the_guides_to_the_source_name_only_paths_that_exist():
    folders = ("fxvae", "tests")
    paths = [str(path) for each in folders for path in [ROOT / each, *(ROOT / each).rglob("*")]]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"] + PAGES["rules.md"])
    assert named
    missing = [n for n in named if not any(p.endswith(f"/{n.rstrip('/')}") for p in paths)]
    assert not missing


def test_every_link_between_pages_leads_to_a_heading():
    def anchors(text):
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)}

    for name, text in PAGES.items():
        for page, anchor in re.findall(r"\]\((?:docs/)?(\w+\.md|(?=#))#?([\w-]*)\)", text):
            assert anchor in anchors(PAGES[page or name]), (name, page, anchor)


def test_every_option_is_in_the_manual():
    assert not [name for name in OPTIONS if f"\n| `{name}` |" not in PAGES["usage.md"]]
