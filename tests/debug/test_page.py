"""The page, in headless Chromium."""

import pytest

from fxvae.debug.page import render
from tests.debug.chromium import module, names

pytestmark = pytest.mark.browser


def test_summary_and_tree(show, report):
    page = show(report.to_html())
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
    assert page.locator("#grid .halo").count() == 3
    assert "mul[:, :, -1:11, 13:29]" in page.inner_text(".added")
    page.select_option("#after-rank", "3")
    assert "mul[:, :, 9:21, 13:29]" in page.inner_text(".added")
    assert "Rank 3 owns rows 10:20, columns 14:28" in page.inner_text("#grid-note")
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
