"""Flame graphs of what is alive, and the page of a diff."""

import re

import pytest

from tests.builders import BUILD, CALL, FIXTURES, MIB, Snapshot, stack
from tests.oom.walks import Walked
from tests.report.page.captures import layered_trace
from tests.timed import sides, timed


def model(attention, mlp, line=0):
    snapshot = Snapshot()
    snapshot.alloc(4 * MIB, BUILD)
    for function, size in (("attend", attention), ("expand", mlp)):
        snapshot.alloc(
            size * MIB, stack(f"/job/model.py:{function}:{line + 9}", f"/job/model.py:forward:{line + 7}") + CALL
        )
    return snapshot


def widths(reader, within=".explorer"):
    return {box.title.partition(",")[0]: round(box.width, 3) for box in reader.boxes(within)}


def test_a_box_is_as_wide_as_what_its_calls_hold(report, tmp_path):
    reader = report("analyze", model(12, 4).save(tmp_path), address="by=stack")
    shown = widths(reader)
    assert shown["allocated: 20 MiB"] == 1
    assert shown["forward  model.py:7: 16 MiB"] == 0.8
    assert shown["attend  model.py:9: 12 MiB"] == 0.6
    assert not [title for title in shown if "_call_impl" in title]
    reader.page.click("text=Every frame")
    assert widths(reader)["_call_impl  module.py:1: 16 MiB"] == 0.8
    reader.press("Home", "Shift+ArrowRight", "Shift+ArrowRight")
    assert widths(reader)["allocated: 4.0 MiB"] == 1


def test_the_graph_by_holder_follows_each_path(report, tmp_path):
    job = Walked()
    job.hold("history['a.b'][*]", [job.alloc(6 * MIB) for _ in range(2)])
    job.hold("history['<i>'][*]", [job.alloc(4 * MIB)])
    job.alloc(4 * MIB)
    job.fail(tmp_path, BUILD, MIB)
    reader = report("analyze", tmp_path, address="by=holder")
    shown = widths(reader)
    assert (shown["history: 16 MiB"], shown["['a.b']: 12 MiB"], shown["(no known reference): 4.0 MiB"]) == (
        0.8,
        0.6,
        0.2,
    )
    assert set(reader.names()) == {"history['a.b'][*]", "history['<i>'][*]", "(no known reference)"}


def test_a_capture_without_holders_does_not_offer_them(report, tmp_path):
    assert report("analyze", model(12, 4).save(tmp_path)).page.is_hidden("[data-by=holder]")


def test_the_keyboard_walks_the_graph_and_widens_a_box(report, tmp_path):
    reader = report("analyze", layered_trace(4).save(tmp_path), address="by=module")
    reader.page.focus("[data-by=stack]")
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowRight", "Enter"):
        reader.page.keyboard.press(key)
    shown = widths(reader)
    assert shown["decoder layer 2 (DecoderLayer_1): 7.0 MiB"] == 1
    assert shown["MLP_1: 4.0 MiB"] == pytest.approx(4 / 7, abs=0.001)
    assert not [title for title in shown if "DecoderLayer_0" in title]
    for key in ("ArrowUp", "Enter"):
        reader.page.keyboard.press(key)
    assert widths(reader)["decoder layer 1 (DecoderLayer_0): 7.0 MiB"] == 0.25


def test_a_diffs_graph_is_signed_and_follows_lines_that_moved(report, tmp_path):
    reader = report("diff", *sides(tmp_path, model(12, 4), model(10, 10, line=30)))
    shown = widths(reader, ".difference")
    assert shown["allocated: +4.0 MiB"] == shown["forward  model.py:7 in A and 37 in B: +4.0 MiB"] == 1
    assert (
        shown["expand  model.py:9 in A and 39 in B: +6.0 MiB"],
        shown["attend  model.py:9 in A and 39 in B: -2.0 MiB"],
    ) == (0.75, 0.25)
    assert not [title for title in shown if "__init__" in title]
    tints = [reader.page.get_attribute(f".difference [title^={name}]", "style") for name in ("expand", "attend")]
    assert "--worse" in tints[0]
    assert "--better" in tints[1]
    reader.page.locator("#memory-over-time-in-a .chart svg").press("Home")
    assert reader.boxes(".difference")[0].title == "allocated: +24 MiB, from 0 B in A to 24 MiB in B"


def test_a_diff_has_its_waterfall_and_both_timelines(report):
    reader = report("diff", FIXTURES / "oom-buckets", FIXTURES / "oom-buckets-fixed")
    bars = reader.bars("#answer #change-in-peak-memory")
    assert (bars[0], bars[1][0], bars[-1]) == (
        ("A, out of memory", "2.77 GiB"),
        "communication buffers",
        ("B", "1.67 GiB"),
    )
    assert [text[:8] for text in reader.page.locator(".instant").all_text_contents()] == ["2.77 GiB", "1.67 GiB"]
    assert reader.names("#categories")[0] == "communication buffers"


def test_a_diffs_graph_has_the_lines_of_a_program_that_was_not_edited(report, tmp_path):
    shown = widths(report("diff", *sides(tmp_path, model(12, 4), model(10, 10))), ".difference")
    assert (shown["expand  model.py:9: +6.0 MiB"], shown["attend  model.py:9: -2.0 MiB"]) == (0.75, 0.25)


def test_drilling_narrows_the_table(report, tmp_path):
    reader = report("analyze", model(12, 4).save(tmp_path), address="by=stack")
    reader.page.click(".boxes [title^=attend]")
    assert [row.bytes["size"] for row in reader.rows()] == [12 * MIB]
    assert "attend" in reader.page.inner_text(".alive .hint")
    reader.page.click(".boxes [title^=allocated]")
    assert sum(row.bytes["size"] for row in reader.rows()) == 20 * MIB


def copying(pageable):
    def work(trace):
        trace.copy(20)
        trace.copy(*((400, "HtoD", "Pageable") if pageable else (20,)))
        trace.idle(10 if pageable else 1)

    return timed(work, compute=99.998 if pageable else 100)


def test_a_diff_folds_rows_that_did_not_change_and_has_no_negative_zero(report, tmp_path):
    reader = report("diff", *sides(tmp_path, copying(False), copying(True)))
    assert reader.names("#parts-of-the-step") == ["copies to the GPU", "GPU idle"]
    reader.page.click("#parts-of-the-step >> text=/Show \\d unchanged/")
    assert {row.name: row.text["change (ms)"] for row in reader.rows("#parts-of-the-step")}["GPU compute"] == "0.00"
    assert not re.search(r"-0(\.0+)?\s", reader.page.inner_text("main"))


def test_a_diffs_kernels_include_the_copies(report, tmp_path):
    reader = report("diff", *sides(tmp_path, copying(False), copying(True)))
    changes = [(row.name, row.text["change (ms)"]) for row in reader.rows("#kernels")]
    assert changes == [("copies to the GPU, pageable", "+400.00"), ("copies to the GPU, pinned", "-20.00")]


def test_the_waterfalls_arrows_lead_from_a_to_b(report, tmp_path):
    def run(copy, compute):
        return timed(lambda trace: trace.copy(copy), compute=compute)

    reader = report("diff", *sides(tmp_path, run(20, 100), run(220, 60)))
    first, last = reader.box(".bars tr:first-child .track span"), reader.box(".bars tr:last-child .track span")
    rise, fall = reader.box(".bars .rises"), reader.box(".bars .falls")
    assert (rise.left, fall.right, fall.left) == pytest.approx((first.right, rise.right, last.right), abs=1)

    def covers_its_corner(selector, x, y):
        return reader.page.evaluate("([name, x, y]) => document.elementFromPoint(x, y).matches(name)", [selector, x, y])

    # An arrow has corners at its tail, and none at its head.
    for selector, edges, corners in ((".rises", rise, [True, False]), (".falls", fall, [False, True])):
        assert [covers_its_corner(selector, x, edges.top + 1) for x in (edges.left + 1, edges.right - 1)] == corners


def test_a_diff_folds_away_the_section_that_did_not_change(report, tmp_path):
    page = report("diff", *sides(tmp_path, model(12, 4), model(12, 4))).page
    assert page.is_hidden(".difference")
    page.click("#memory summary")
    assert page.is_visible(".difference")
    page.locator(".chart .drawing path").first.wait_for(state="attached")
