"""The docs show what the code does, and name files that exist."""

import re
import shlex

import torch
import torch.nn.functional as F

from fxvae.cli import main
from fxvae.driver.plan import lower_rank, partition
from fxvae.options import OPTIONS, Options
from tests.listing import graph_text, module_text, plan_text
from tests.manual.pages import PAGES, ROOT, blocks
from tests.splitting import skip, visit_graphs

GUIDES = ("memory.md", "multi-gpu.md", "serving.md", "video.md", "measuring.md", "debugging.md")
MOST_WORDS = 18_000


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


def test_the_guide_to_the_source_names_only_paths_that_exist():
    folders = ("fxvae", "tests", "bench")
    paths = [str(path) for each in folders for path in [ROOT / each, *(ROOT / each).rglob("*")]]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"])
    assert named
    missing = [n for n in named if not any(p.endswith(f"/{n.rstrip('/')}") for p in paths)]
    assert not missing


def test_every_link_between_pages_leads_to_a_heading():
    def anchors(text):
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)}

    for name, text in PAGES.items():
        for page, anchor in re.findall(r"\]\((?:docs/)?([\w-]+\.md|(?=#))#?([\w-]*)\)", text):
            assert anchor in anchors(PAGES[page or name]), (name, page, anchor)


def test_every_option_is_in_the_manual():
    assert not [name for name in OPTIONS if f"\n| `{name}` |" not in PAGES["reference.md"]]


def test_every_page_that_the_source_names_exists():
    files = [*ROOT.glob("*.md"), *ROOT.glob("tests/**/*.mk")]
    files += [path for top in ("fxvae", "tests", "bench") for path in ROOT.glob(f"{top}/**/*.py")]
    named = {page for path in files for page in re.findall(r"docs/([\w-]+\.md)", path.read_text())}
    assert not named - PAGES.keys()


def test_every_command_in_the_manual_is_well_formed():
    lines = [line for page in PAGES for text in blocks(page, "sh") for line in text.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("fxvae ")]
    assert commands
    for _, name, *arguments in commands:
        main.commands[name].make_context(name, arguments)


def test_every_guide_opens_with_code():
    for page in GUIDES:
        opening, _ = PAGES[page].split("```", 1)
        assert len(opening.split()) < 30, page


def test_the_benchmarks_name_no_commit():
    assert not re.findall(r"\b(?=\d*[a-f])[0-9a-f]{7,40}\b", PAGES["benchmarks.md"])


def test_the_manual_stays_short():
    """All pages and the README, less the architecture and the table of models."""
    pages = PAGES | {"architecture.md": "", "models.md": PAGES["models.md"].split("| Case |")[0]}
    words = {name: len(text.split()) for name, text in pages.items()}
    assert sum(words.values()) < MOST_WORDS, words
