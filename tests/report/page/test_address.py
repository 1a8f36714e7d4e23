"""The whole view lives in the page's address."""

import re
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.builders import FIXTURES, MIB, Snapshot, Trace
from tracekit.report.palette import CATEGORIES

RANKS = "analyze", FIXTURES / "zero2-ranks"


def test_back_restores_the_menu_and_the_chart_together(report):
    reader = report(*RANKS)
    page, of_first = reader.page, reader.instant
    reader.switch(3)
    of_last = reader.instant
    assert of_last != of_first
    page.goto("about:blank")
    page.go_back()
    expect(page.locator(".instant")).to_have_text(of_last)
    expect(page.locator("#memory-over-time select")).to_have_value("rank-3-cuda-0")
    page.go_back()
    expect(page.locator(".instant")).to_have_text(of_first)
    expect(page.locator("#memory-over-time select")).to_have_value("rank-0-cuda-0")


def test_a_shared_link_shows_the_same_picture(report):
    reader = report(*RANKS)
    reader.switch(2)
    reader.drag(0.3, 0.5)
    reader.click(0.6)
    reader.page.click("[data-by=stack]")
    reader.page.click("nav >> text=Details")
    other = report(*RANKS, address=reader.page.url.partition("#")[2])
    expect(other.page.locator("#details")).to_be_in_viewport()
    assert (other.instant, other.rows()) == (reader.instant, reader.rows())
    assert other.pixels(CATEGORIES["activation"]) == reader.pixels(CATEGORIES["activation"])


def test_a_run_of_keys_is_one_step_back(report):
    reader = report(*RANKS)
    before = reader.instant
    reader.press(*["ArrowRight"] * 5)
    expect(reader.page).to_have_url(re.compile(f"at={reader.event}$"))
    reader.page.go_back()
    expect(reader.page.locator(".instant")).to_have_text(before)


@pytest.mark.parametrize(
    "address",
    [
        "device=rank-9&by=<b>&at=x&from=9&to=3",
        "at=1e99&from=-1e99&to=1e99",
        "from=5&to=6&low=9&high=-9",
        "%&=&&",
        "drill=[1,{}]&opened=7&closed=[&sort=-none&rows=-1&open=nothing&section=nowhere",
    ],
)
def test_a_mangled_address_still_shows_the_first_device(report, address):
    reader = report(*RANKS, address=address)
    assert reader.page.input_value("#memory-over-time select") == "rank-0-cuda-0"
    assert "parameter tensors" in reader.names()


def test_switching_rank_keeps_the_place_in_the_step_and_the_axis(report):
    reader = report(*RANKS)

    def top_of_weights():
        return min(y for _, y in reader.pixels(CATEGORIES["parameter"], (0.7, 0.8)))

    whole = top_of_weights()
    reader.switch(3)
    assert top_of_weights() == whole
    reader.switch(0)
    reader.drag(0.55, 0.7)
    reader.click(0.5)
    place, zoomed, event = reader.instant.split(" s, ")[1], top_of_weights(), reader.event
    assert place.startswith("training, step 3")
    reader.switch(3)  # This rank has far more events in a step.
    assert reader.event != event
    assert reader.instant.split(" s, ")[1] == place
    assert int(reader.address["from"]) < reader.event < int(reader.address["to"])
    assert top_of_weights() == zoomed


def test_modules_and_operators_follow_the_rank_and_name_it(report, tmp_path):
    for rank in (0, 1):
        trace = Trace(distributedInfo={"rank": rank})
        with trace.span(f"nn.Module: OfRank_{rank}", "python_function"):
            trace.alloc((3 - rank) * MIB, f"aten::of_rank_{rank}", tracked=True)
        trace.save(tmp_path, f"rank{rank}.json")
    snapshot = Snapshot()
    snapshot.alloc(MIB)
    snapshot.save(tmp_path, "rank2.pickle")
    reader = report("analyze", tmp_path)
    reader.switch(1)
    expect(reader.page.locator("#tables-of-memory select")).to_have_value("rank-1-cuda-0")
    expect(reader.page.locator("#modules tbody")).to_contain_text("OfRank_1")
    expect(reader.page.locator("#memory-by-operator tbody")).to_contain_text("aten::of_rank_1")
    reader.switch(2)
    expect(reader.page.locator("#modules table")).to_be_hidden()
    expect(reader.page.locator("#modules .absent")).to_be_visible()


def view_of(reader):
    page = reader.page
    return {
        "boxes": reader.boxes(),
        "rows": reader.rows(),
        "filter": page.input_value(".alive input"),
        "frames": page.locator(".alive .frames").all_text_contents(),
        "tabs": page.locator("[role=tab][aria-selected=true]").all_text_contents(),
        "folds": page.locator("details[open] > summary").all_text_contents(),
    }


def test_a_link_and_back_keep_the_drill_the_filter_the_sort_and_what_is_open(report):
    reader = report(*RANKS, address="by=stack")
    page = reader.page
    actions = {
        "drill": page.locator(".boxes button").nth(2).click,
        "filter": lambda: page.fill(".alive input", "py"),
        "sort": page.locator(".alive th >> text=site").click,
        "opened": page.locator(".alive td button").first.click,
        "tab": lambda: reader.open_tab("Memory by rank"),
        "open": page.locator("#details summary").first.click,
    }
    views = [view_of(reader)]
    for key, act in actions.items():
        act()
        page.wait_for_url(f"**{key}=*")
        views.append(view_of(reader))
    # A box near the root holds everything, but no other action may leave the page as it was.
    assert all(before != after for before, after in pairwise(views[1:]))
    assert view_of(report(*RANKS, address=page.url.partition("#")[2])) == views[-1]
    for before in reversed(views[:-1]):
        page.go_back()
        page.evaluate("new Promise(requestAnimationFrame)")
        assert view_of(reader) == before


def test_the_menu_is_beside_the_chart_and_does_not_scroll_the_page(report):
    reader = report(*RANKS, address="section=memory-over-time")
    page = reader.page
    scrolled = page.evaluate("scrollY")
    page.focus("#memory-over-time select")
    page.keyboard.press("ArrowDown")
    page.wait_for_url("**device=*")
    assert page.evaluate("scrollY") == scrolled > 0
    # Only the chart's own buttons lie between the two.
    for _ in range(page.locator(".history button:visible").count() + 1):
        page.keyboard.press("Tab")
    expect(reader.chart).to_be_focused()
    page.focus("nav a")
    assert page.evaluate("scrollY") == scrolled
