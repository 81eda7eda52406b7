"""Hard questions to the page: in a narrow and a wide window, by mouse and by keyboard alone."""

import functools
import re

import pytest
import torch

import fxvae
from fxvae.cli.models.presets import build_preset
from fxvae.support.units import in_bytes
from tests.debug.chromium import module
from tests.zoo import ZOO

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def wan():
    case = ZOO["wan21"]
    return fxvae.diff(case.build().decode, case.latent(16, 24, 3), world_size=8)


@pytest.fixture(scope="module")
def encoder():
    with torch.device("meta"):
        vae, x = build_preset("sd", device="meta"), torch.empty(1, 3, 256, 256)
    return fxvae.diff(vae.encode, x, world_size=4, against={"strided_conv": "halo"})


class Reader:
    """Does each thing with the mouse, or else with Tab and the keys."""

    def __init__(self, page, uses_keys):
        self.page, self.uses_keys = page, uses_keys

    def tab_to(self, selector):
        wanted = self.page.locator(selector).first.element_handle()
        where = "x => document.activeElement.compareDocumentPosition(x)"
        for _ in range(500):
            if not (position := wanted.evaluate(where)):
                return
            self.page.keyboard.press("Tab" if position & 4 else "Shift+Tab")
        pytest.fail(f"Tab does not reach {selector}")

    def press(self, selector):
        if not self.uses_keys:
            return self.page.locator(selector).first.click()
        self.tab_to(selector)
        return self.page.keyboard.press("Enter")

    def choose(self, selector, place):
        if not self.uses_keys:
            self.page.select_option(selector, index=place)
            return
        self.tab_to(selector)
        steps = place - self.page.locator(selector).evaluate("x => x.selectedIndex")
        for _ in range(abs(steps)):
            self.page.keyboard.press("ArrowDown" if steps > 0 else "ArrowUp")

    def search(self, text):
        self.page.keyboard.press("/") if self.uses_keys else self.page.click("#search")
        self.page.keyboard.type(text)

    def sees(self, selector):
        """Whether the element's top is in the window, and nothing lies over it."""
        return self.page.locator(selector).first.evaluate(
            """x => {
                const box = x.getBoundingClientRect();
                return x.contains(document.elementFromPoint(box.x + box.width / 2, box.y + 6));
            }"""
        )

    @property
    def selected(self):
        return int(self.page.get_attribute(".node.selected", "id").removeprefix("node-"))


@pytest.fixture(params=["900-mouse", "900-keys", "1440-mouse", "1440-keys"])
def read(request, show):
    width, means = request.param.split("-")

    def open_report(report):
        page = show(page_of(report))
        page.set_viewport_size({"width": int(width), "height": 900})
        return Reader(page, means == "keys")

    return open_report


@functools.cache
def page_of(report):
    return report.to_html()


@functools.cache
def data_of(report):
    return report.to_dict()


def test_the_memory_peak_is_easy_to_hit(read, wan):
    reader = read(wan)
    curve = [node["fates"][0]["memory"][0] for node in data_of(wan)["nodes"]]
    peak = curve.index(max(curve))
    for beside in (-2, 2):
        if reader.uses_keys:
            reader.press("#memory-sensor")
        else:
            reader.page.locator("#memory").scroll_into_view_if_needed()
            box = reader.page.locator("#memory .rule").nth(1).bounding_box()
            x = box["x"] + box["width"] * (peak + 0.5) / len(curve) + beside
            reader.page.mouse.click(x, box["y"])
        assert reader.selected == peak
    assert reader.sees(".node.selected")
    assert f"holds {in_bytes(max(curve))}" in reader.page.inner_text(".node.selected")


def test_the_first_hit_for_attention_is_the_attention(show, wan):
    page = show(page_of(wan))
    page.fill("#search", "attention")
    assert page.inner_text(".node.selected strong") == "scaled_dot_product_attention"


@pytest.mark.parametrize("width", [600, 1440])
def test_nothing_lies_over_the_focused_control(show, report, width):
    page = show(page_of(report))
    page.set_viewport_size({"width": width, "height": 700})
    reader = Reader(page, uses_keys=True)
    page.click("#expand")
    page.evaluate("scrollTo(0, 0)")
    page.focus("#legend summary")
    reader.tab_to("#search")
    assert reader.sees(":focus")
    for key in ["Tab"] * 16 + ["Shift+Tab"] * 16:
        page.keyboard.press(key)
        assert reader.sees(":focus"), page.evaluate("document.activeElement.id")
    page.keyboard.type("output")
    assert reader.sees("#search")
    assert reader.sees(".node.selected")


def test_the_figures_of_a_node_are_beside_it(read, wan):
    reader = read(wan)
    reader.press("#expand")
    reader.press('[data-path="decoder.up_blocks.0"] .node:visible >> nth=1')
    assert reader.sees(".node.selected")
    assert reader.sees("#grid")
    assert "up_blocks.0" in reader.page.inner_text("#grid-title")


def test_the_view_lives_in_the_url(read, wan):
    reader = read(wan)
    page = reader.page

    def shown():
        texts = map(page.inner_text, ("#tree", "aside", "#count"))
        return (
            reader.selected,
            page.input_value("#after-rank"),
            page.input_value("#rewrite"),
            *texts,
        )

    reader.choose("#after-rank", 5)
    unfiltered = shown()
    reader.press('#summary button:has-text("all-gather KV")')
    chosen, link = shown(), page.url
    assert "Rank 5 owns" in page.inner_text("#grid")
    page.goto("about:blank")
    for come_back in (page.go_back, page.reload):
        come_back()
        assert shown() == chosen
        assert reader.sees(".node.selected")
    page.go_back()
    assert shown() == unfiltered
    page.goto("about:blank")
    page.goto(link)
    assert shown() == chosen


def test_a_damaged_link_opens_the_first_view(show, report):
    page = show(report.to_html())
    first = page.inner_text("body")
    link = page.url.partition("#")[0]
    page.goto("about:blank")
    page.goto(link + '#node=999&after={"variant":3}&before=null&search=7&open=[&rewrite="none"')
    assert page.inner_text("body") == first


def test_two_plans_are_labelled_and_stay_on_one_rank(read, encoder):
    reader = read(encoder)
    page, data = reader.page, data_of(encoder)
    for picker, rank in (("#after-rank", 2), ("#before-rank", 1)):
        reader.choose(picker, rank)
        assert page.input_value("#before-rank") == page.input_value("#after-rank") == str(rank)
    for side, variant in zip(("before", "after"), data["variants"], strict=True):
        peak = in_bytes(variant["peak_memory"][1])
        assert f"{side}, rank 1 peaks at {peak}" in page.inner_text("#memory-note")
    row = module(page, "encoder.down_blocks").locator("summary").first.inner_text()
    assert re.search(r"(?s)before.*channel-split.*after.*halo.*\d+ changed", row)
    codes = ([each["code"]["planned"][1] for each in node["fates"]] for node in data["nodes"])
    assert f", {sum(a != b for a, b in codes)} changed" in page.inner_text("#count")


def test_each_byte_is_shown_once_with_its_senders(read, encoder):
    reader = read(encoder)
    page, nodes = reader.page, data_of(encoder)["nodes"]
    early = next(n for n in nodes if "came with the collective" in str(n["fates"][1]["reasons"]))
    norm = next(n for n in reversed(nodes[: early["index"]]) if n["op"] == "aten.group_norm")
    for node in (norm, early, nodes[-1]):
        reader.search(node["name"])
        while reader.selected != node["index"]:
            page.keyboard.press("Enter")
        fate = node["fates"][1]
        size, senders = in_bytes(fate["bytes_received"][0]), str(fate["senders"][0])[1:-1]
        assert senders
        assert re.findall(r"(\S+ \w*B) from", page.inner_text(".selected .added .listing")) == [
            size
        ]
        assert f"receives {size}" in page.inner_text(".selected .added .head")
        sentence = rf"receives {size} from ranks? {senders}\."
        assert re.search(sentence, page.inner_text("#grid .after"))
        assert re.search(sentence, str(encoder.select(module=node["module"] or None, fold=False)))
        page.fill("#search", "")
        page.locator("#search").blur()


def test_the_focus_stays(read, wan):
    reader = read(wan)
    page = reader.page
    for control in ("#chip-0-2", "#shard-after-3", "#show-0-1", "#peak-after", "#tree summary"):
        reader.press(control)
        assert page.locator(control).first.evaluate("x => x === document.activeElement")
    reader.search("conv2")
    first = reader.selected
    page.keyboard.press("Enter")
    assert reader.selected > first
    assert reader.sees(".node.selected")
    page.keyboard.press("Shift+Enter")
    assert reader.selected == first
    assert page.evaluate("document.activeElement.id") == "search"


def test_the_selection_stays_in_view_and_the_first_hit_opens(read, wan):
    reader = read(wan)
    page = reader.page
    reader.press("#expand")
    reader.press("#peak-after")
    node = reader.selected
    for picker, place in (("#after-rank", 3), ("#after-stage", 4), ("#before-stage", 1)):
        reader.choose(picker, place)
        assert reader.selected == node
        assert reader.sees(".node.selected")
    reader.press("#collapse")
    reader.press('#summary button:has-text("all-gather KV")')
    assert reader.sees(".node.selected")
    assert "attentions" in page.inner_text("#grid-title")
    reader.search("nothing like it")
    assert page.inner_text("#grid-title") == "No node is selected."


def test_ranks_are_listed_and_compared_in_one_step(read, wan):
    reader = read(wan)
    page, (variant,) = reader.page, data_of(wan)["variants"]
    for rank, row in enumerate(page.locator(".ranks tr").all_inner_texts()[1:]):
        assert in_bytes(variant["bytes_received"][rank]) in row
        assert in_bytes(variant["peak_memory"][rank]) in row
    assert rank == 7
    assert page.is_visible("#before-rank")
    reader.press("#compare-0-5")
    pickers = "#before-stage", "#before-rank", "#after-stage", "#after-rank"
    assert list(map(page.input_value, pickers)) == ["planned", "5", "planned", "0"]
    reader.press("#legend summary")
    assert "A window reaches across a cut" in page.inner_text("#legend")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_stands_out(show, wan, scheme):
    page = show(page_of(wan))
    page.emulate_media(color_scheme=scheme)

    def luminance(selector, part):
        colour = page.locator(selector).first.evaluate(f"x => getComputedStyle(x).{part}")
        levels = [int(each) / 255 for each in re.findall(r"\d+", colour)[:3]]
        linear = [x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in levels]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    pairs = [
        ((".owner:not(.own)", "fill"), (".shard:not(.own)", "fill")),
        ((".owner:not(.own)", "fill"), (".shard.own", "fill")),
        ((".tick", "fill"), (".card", "backgroundColor")),
        (("tr.after button", "color"), ("tr.after", "backgroundColor")),
        ((".type", "color"), (".added .changed", "backgroundColor")),
        *(
            ((chip, "color"), (chip, "backgroundColor"))
            for chip in map("#chip-0-{}".format, range(6))
        ),
    ]
    for ink, ground in pairs:
        darker, lighter = sorted((luminance(*ink), luminance(*ground)))
        assert lighter / darker >= 4.5, ink
