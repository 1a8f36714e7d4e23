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


def test_a_diffs_graph_is_signed_and_ignores_lines_that_moved(report, tmp_path):
    reader = report("diff", *sides(tmp_path, model(12, 4), model(10, 10, line=30)))
    shown = widths(reader, ".difference")
    assert shown["allocated: +4.0 MiB"] == shown["forward  model.py: +4.0 MiB"] == 1
    assert (shown["expand  model.py: +6.0 MiB"], shown["attend  model.py: -2.0 MiB"]) == (0.75, 0.25)
    assert not [title for title in shown if "__init__" in title]
    tints = [reader.page.get_attribute(f".difference [title^={name}]", "style") for name in ("expand", "attend")]
    assert "--worse" in tints[0]
    assert "--better" in tints[1]
    reader.page.locator("#memory-over-time-in-a .chart svg").press("Home")
    assert reader.boxes(".difference")[0].title == "allocated: +24 MiB, from 0 B in A to 24 MiB in B"


def test_a_diff_has_its_waterfall_and_both_timelines(report):
    reader = report("diff", FIXTURES / "oom-buckets", FIXTURES / "oom-buckets-fixed")
    assert reader.page.inner_text("main").startswith("Peak memory 2.77 -> 1.67 GiB")
    assert reader.page.locator("#change-in-peak-memory th").all_inner_texts()[:2] == ["A, out of memory", "comm_buffer"]
    assert [text[:8] for text in reader.page.locator(".instant").all_inner_texts()] == ["2.77 GiB", "1.67 GiB"]
    assert reader.names("#categories")[0] == "comm_buffer"


def test_a_diff_gives_each_name_one_figure_and_no_negative_zero(report, tmp_path):
    def run(pageable):
        def work(trace):
            trace.copy(20)
            trace.copy(*((400, "HtoD", "Pageable") if pageable else (20,)))
            trace.idle(10 if pageable else 1)

        return timed(work, compute=99.998 if pageable else 100)

    reader = report("diff", *sides(tmp_path, run(False), run(True)))
    text = reader.page.inner_text("main")
    assert text.count("everything else") == 1
    assert not re.search(r"-0(\.0+)?\s", text)
    assert {row.name: row.text["change (ms)"] for row in reader.rows("#parts-of-the-step")}["compute"] == "0.00"
    # The finding speaks of the pageable half and the table of all the copies, so the finding must say so.
    assert "host_to_device: 1.00 GB of 2.00 GB per step is pageable, at 2.5 GB/s" in text
    assert "which takes the whole from 50.0 to 4.8 GB/s" in text
    assert "2.00 GB per step, 50.0 -> 4.8 GB/s" in text
