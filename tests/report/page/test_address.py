"""The device, the zoom and the instant live in the page's address."""

import re

import pytest
from playwright.sync_api import expect

from tests.builders import FIXTURES, MIB, Snapshot, Trace
from tracekit.report.palette import CATEGORIES

RANKS = "analyze", FIXTURES / "zero2-ranks"


def switch(reader, rank):
    reader.page.select_option("nav select", label=f"rank {rank}, cuda:0")
    expect(reader.page.locator("#memory-over-time .device")).to_have_text(f"rank {rank}, cuda:0")


def test_back_restores_the_menu_and_the_chart_together(report):
    reader = report(*RANKS)
    page, of_first = reader.page, reader.instant
    switch(reader, 3)
    of_last = reader.instant
    assert of_last != of_first
    page.goto("about:blank")
    page.go_back()
    expect(page.locator(".instant")).to_have_text(of_last)
    expect(page.locator("nav select")).to_have_value("rank-3-cuda-0")
    page.go_back()
    expect(page.locator(".instant")).to_have_text(of_first)
    expect(page.locator("nav select")).to_have_value("rank-0-cuda-0")


def test_a_shared_link_shows_the_same_picture(report):
    reader = report(*RANKS)
    switch(reader, 2)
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
    ["device=rank-9&by=<b>&at=x&from=9&to=3", "at=1e99&from=-1e99&to=1e99", "from=5&to=6&low=9&high=-9", "%&=&&"],
)
def test_a_mangled_address_still_shows_the_first_device(report, address):
    reader = report(*RANKS, address=address)
    assert reader.page.input_value("nav select") == "rank-0-cuda-0"
    assert "parameter" in reader.names()


def test_switching_rank_keeps_the_place_in_the_step_and_the_axis(report):
    reader = report(*RANKS)

    def top_of_weights():
        return min(y for _, y in reader.pixels(CATEGORIES["parameter"], (0.7, 0.8)))

    whole = top_of_weights()
    switch(reader, 3)
    assert top_of_weights() == whole
    switch(reader, 0)
    reader.drag(0.55, 0.7)
    reader.click(0.5)
    place, zoomed, event = reader.instant.split(" s, ")[1], top_of_weights(), reader.event
    assert place.startswith("training, step 3")
    switch(reader, 3)  # This rank has far more events in a step.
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
    switch(reader, 1)
    expect(reader.page.locator("#modules h2")).to_have_text("Modules rank 1, cuda:0")
    expect(reader.page.locator("#modules tbody")).to_contain_text("OfRank_1")
    expect(reader.page.locator("#memory-by-operator tbody")).to_contain_text("aten::of_rank_1")
    switch(reader, 2)
    expect(reader.page.locator("#modules table")).to_be_hidden()
    expect(reader.page.locator("#modules .absent")).to_be_visible()
