"""Host memory and the candidates of `tune`, on the page."""

import pytest

import tracekit
from tests.builders import FIXTURES, GIB
from tests.report.page.reader import as_read, screen_of
from tracekit.report.blocks import Advice
from tracekit.report.screens import tune as tune_screen
from tracekit.units import format_bytes, format_ms

OFFLOADED = FIXTURES / "opt-offload"


def test_the_hosts_memory_is_what_whatif_gives_for_no_change(report):
    shown = dict(report("analyze", OFFLOADED).bars("#host-memory"))
    assert shown["one rank"] == format_bytes(tracekit.analyze(OFFLOADED).whatif().to_dict()["host_peak_bytes"])
    assert {"master weights", "optimizer state", "rounding of pinned blocks"} <= set(shown)


def test_the_candidates_are_those_of_tune_in_its_order(report):
    reader, candidates = report("analyze", OFFLOADED), tracekit.tune(OFFLOADED).candidates
    steps, peaks = (reader.bars(f"#predicted-{what}-with-other-settings") for what in ("step", "peak"))
    assert steps == list(zip(candidates["change"], map(format_ms, candidates["step_ms"]), strict=True))
    assert peaks[0][1].startswith(f"{candidates['peak_bytes'][0] / GIB:.1f} GiB")


def test_tune_opens_with_its_own_verdict_and_edits(report):
    page = report("tune", OFFLOADED).page
    answer = tune_screen.screen(tracekit.tune(OFFLOADED)._answer).answer
    (advice,) = (block for block in answer if isinstance(block, Advice))
    assert page.inner_text("h1") == page.title() == as_read(answer[0].title)
    assert page.locator(".first .edit pre").all_text_contents() == [edit.code for edit in advice.fixes[0].edits] != []
    assert as_read(screen_of(OFFLOADED).answer[0].title) not in page.text_content("main")


def test_tune_draws_every_limit_for_the_machine_that_it_is_given(report):
    reader = report("tune", OFFLOADED, "--capacity", "12GiB", "--host-ram", "48GiB")
    page, best = reader.page, tracekit.tune(OFFLOADED, capacity="12GiB", host_ram="48GiB")._answer.best
    room = format_bytes(best.estimate.room.least)
    assert 10 * GIB < best.estimate.room.least < 12 * GIB
    assert all(room in page.inner_text(part) for part in ("header", ".picture .legend", ".history .legend"))
    assert all("48.00 GiB" in page.inner_text(part) for part in ("header", "#host-memory"))
    recorded_capacity = format_bytes(tracekit.analyze(OFFLOADED)._run.devices[0].capacity)
    assert recorded_capacity not in page.text_content("main")


@pytest.mark.parametrize("name", ["ranks-slow-loader", "oom-fragmentation", "opt-offload"])
def test_predictions_give_no_second_verdict_and_no_second_first_fix(report, name):
    page, screen = report("analyze", FIXTURES / name).page, screen_of(FIXTURES / name)
    fixes = [fix for block in screen.everything() if isinstance(block, Advice) for fix in block.fixes]
    assert page.locator(".verdict .title").all_inner_texts() == [as_read(screen.answer[0].title)]
    assert page.locator(".good").count() == 0
    assert page.locator(".fix").count() == len(fixes)
    assert [text.lower() for text in page.locator(".first .claim > :last-child").all_inner_texts()] == [
        as_read(fixes[0].claim).lower()
    ]
    assert page.locator("[id^=predicted] .bars:visible").count() == 0


def test_a_job_that_no_setting_cures_has_a_page_without_candidates(report):
    page = report("analyze", FIXTURES / "oom-leak").page
    assert (page.locator("#memory-over-time").count(), page.locator("[id^=predicted]").count()) == (1, 0)
