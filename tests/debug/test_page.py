"""The page, in headless Chromium."""

import pytest
import torch

import fxvae
from fxvae.debug.page import render
from tests.debug.chromium import module, names
from tests.models.faulty import Block, Net, image

pytestmark = pytest.mark.browser
EACH_TOUCHES_A_CUT = """(cells, cuts) => cells.every(cell => cuts.some(cut => {
    const { left, right, top, bottom } = cell.getBoundingClientRect();
    return left - 1 <= cut.x + cut.width && cut.x <= right + 1
        && top - 1 <= cut.y + cut.height && cut.y <= bottom + 1;
}))"""


def test_summary_and_tree(show, report):
    page = show(report.to_html())
    assert "f32[1,4,20,28] → f32[1,3,20,28]" in page.inner_text("#subtitle")
    assert "2 × 2" in page.inner_text("#summary")
    assert "halo exchange 2" in page.inner_text("#summary")
    assert not module(page, "down").locator(".node").count()
    module(page, "down").locator("summary").click()
    assert "stride=[2, 2]" in module(page, "down").locator(".removed").inner_text()
    assert "all_to_all" in module(page, "down").locator(".added").inner_text()
    before, after = (module(page, "down").locator(s).bounding_box() for s in (".removed", ".added"))
    assert before["y"] == after["y"]
    assert before["x"] + before["width"] <= after["x"]
    page.click("#collapse")
    assert not module(page, "down").locator(".node").count()


def test_unchanged_nodes_fold_and_unfold(show, report):
    page = show(report.to_html())
    page.click("#expand")
    assert "silu" not in names(page)
    page.get_by_text("2 unchanged: silu, mul").click()
    module(page, "block").locator(".fold .node").first.wait_for()
    assert "silu" in names(page)
    page.uncheck("#fold")
    assert len(names(page)) == len(report.to_dict()["nodes"])


def test_search_and_rewrite_filter(show, report):
    page = show(report.to_html())
    page.keyboard.press("/")
    page.keyboard.type("block.c")
    assert names(page) == ["convolution"]
    page.fill("#search", "no (such[ thing")
    assert "No node passes" in page.inner_text("#tree")
    page.fill("#search", "")
    page.locator("#summary button", has_text="boundary pad").click()
    assert (names(page), page.input_value("#rewrite")) == (["pad"], "boundary pad")


def test_ranks_and_stages_change_the_code_and_the_shard_map(show, report):
    page = show(report.select(module="block.conv", rank=1).to_html())
    assert page.locator("#grid .shard").count() == 4
    assert page.locator("#grid rect.halo").count() == 3
    assert "mul[:, :, -1:11, 13:29]" in page.inner_text(".added")
    page.select_option("#after-rank", "3")
    assert "mul[:, :, 9:21, 13:29]" in page.inner_text(".added")
    assert "Rank 3 owns rows 10:20, columns 14:28" in page.inner_text("#grid")
    page.click('#grid .shard[data-rank="2"]')
    assert page.input_value("#after-rank") == "2"

    page.select_option("#before-stage", "planned")
    page.select_option("#before-rank", "0")
    assert "mul[:, :, -1:11, -1:15]" in page.inner_text(".removed")
    assert page.locator("#memory .curve").count() == 2
    page.select_option("#after-stage", "emitted")
    page.get_by_text("more lines").click()
    assert "the halo came with the collective before" in page.inner_text(".added")
    assert "f32[1,4,12,16] = cat(" in page.inner_text(".added")


def test_a_click_on_the_memory_curve_selects_a_node(show, report):
    page = show(report.select(module="down").to_html())
    assert "Rank 0 peaks at" in page.inner_text("#memory-note")
    sensor = page.locator("#memory .sensor")
    sensor.click(position={"x": sensor.bounding_box()["width"] - 2, "y": 20})
    assert page.inner_text(".node.selected strong") == "output"


def test_a_click_on_the_very_tip_of_the_peak_selects_it(show, report):
    page = show(report.to_html())
    curve = [node["fates"][0]["memory"][0] for node in report.to_dict()["nodes"]]
    peak = curve.index(max(curve))
    assert page.get_attribute(".node.selected", "id") != f"node-{peak}"
    page.locator("#memory").scroll_into_view_if_needed()
    top = page.locator("#memory .rule").last.bounding_box()
    page.mouse.click(top["x"] + top["width"] * (peak + 0.5) / len(curve), top["y"] - 1)
    assert page.get_attribute(".node.selected", "id") == f"node-{peak}"


def test_back_leaves_a_search_in_one_step(show, report):
    page = show(report.to_html())
    page.select_option("#after-rank", "2")
    view = page.url, page.inner_text("#tree")
    for _ in range(2):  # The second time, the field has kept the focus.
        page.focus("#search")
        page.keyboard.type("conv")
        page.keyboard.press("Enter")
        page.go_back()
        assert (page.url, page.inner_text("#tree")) == view


def test_hits_are_counted_and_those_with_a_rewrite_come_first(show, report):
    page = show(report.to_html())
    page.fill("#search", "block")
    found = []
    for place in range(1, 6):
        assert page.inner_text("#hits") == f"{place} of 5 hits"
        found.append(page.inner_text(".node.selected strong"))
        page.keyboard.press("Enter")
    assert found == ["group_norm", "convolution", "silu", "mul", "add"]
    page.fill("#search", "window reaches")  # Only reasons have these words.
    assert "convolution" in names(page)
    page.fill("#search", "nothing like it")
    assert page.inner_text("#hits") == "0 hits"


def test_each_control_acts_on_its_own_plan_whatever_their_ranks(show):
    with torch.device("meta"):
        x = torch.empty(1, 4, 20, 28)
        page = show(fxvae.diff(Net(), x, world_size=2, against={"world_size": 4}).to_html())

    def press(control):
        """Return the plan and the rank of each side, once its figure is seen to agree."""
        page.click(control)
        sides = []
        for name in ("before", "after"):
            plan, rank = (int(page.input_value(f"#{name}-{key}")) for key in ("variant", "rank"))
            assert page.locator(f"#grid .{name} .shard").count() == (2, 4)[plan]
            assert page.get_attribute(f"#grid .{name} .shard.own", "data-rank") == str(rank)
            sides.append((plan, rank))
        return sides

    assert press("#show-1-3") == [(0, 1), (1, 3)]
    assert press("#show-1-0") == [(0, 0), (1, 0)]
    assert press("#compare-0-1") == [(0, 1), (0, 0)]
    assert press("#show-1-2") == [(0, 1), (1, 2)]
    assert press("#compare-1-3") == [(1, 3), (1, 2)]
    assert press("#shard-before-1") == [(1, 1), (1, 2)]
    assert press("#show-0-0") == [(0, 0), (1, 0)]


def test_a_graph_break_shows_with_its_cause(show):
    block = Block()

    def twice(x):
        x = block(x)
        torch._dynamo.graph_break()
        return block(x)[:, :2]

    page = show(fxvae.diff(twice, image(8, 6), world_size=2).to_html())
    assert "f32[1,4,8,6] → f32[1,2,8,6]" in page.inner_text("#subtitle")
    assert "2 graphs" in page.inner_text("#subtitle")
    assert "test_page.py" in page.inner_text("#summary")
    assert "Graph breaks make 2 graphs" in page.inner_text(".warning")
    page.select_option("#rewrite", "output")
    assert len(names(page)) == 2


def test_two_sets_of_options(show, two_plans):
    page = show(two_plans.to_html())
    assert page.locator("#summary .card").count() == 2
    page.click("#expand")
    assert "channel-split" in module(page, "down").locator(".removed").inner_text()
    assert "halo exchange" in module(page, "down").locator(".added").inner_text()


def test_divergence_has_a_heat_map(show, faulty):
    page = show(faulty.to_html())
    assert "lies on a seam" in page.inner_text(".verdict.bad")
    # Two rows of 29 and four columns of 23, which cross.
    assert page.locator(".heat .hot").count() == 2 * 29 + 4 * 23 - 8
    cuts = [cut.bounding_box() for cut in page.locator(".heat .cut").all()]
    assert len(cuts) == 3
    assert page.locator(".heat .hot").evaluate_all(EACH_TOUCHES_A_CUT, cuts)
    page.click("#collapse")
    page.get_by_text("Show the node").click()
    assert page.inner_text(".node.selected strong") == "blur"


def test_it_fits_a_narrow_window(show, faulty):
    page = show(faulty.to_html())
    page.set_viewport_size({"width": 420, "height": 800})
    page.click("#expand")
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_markup_in_names_stays_text(show, report):
    text = '</script></title><!--<b id="markup">&amp;"$data'
    data = report.to_dict() | {"title": text, "inputs": text}
    data["variants"][0]["warnings"] = [text]
    for node in data["nodes"]:
        node.update(module=text, name=text, source=text)
        node["fates"][0].update(reasons=[text])
        node["fates"][0]["code"]["captured"] = [[text]]
    page = show(render(data))
    page.uncheck("#fold")
    assert not page.locator("#markup").count()
    assert page.title().startswith(text)
    for place in ("h1", ".warning", ".module .name", ".why", ".removed .line", "#grid-title"):
        assert text in page.inner_text(place)
