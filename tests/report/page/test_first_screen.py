"""The header, the verdict, its picture and its fixes, and the way from there to the rest."""

import re

import pytest
from playwright.sync_api import expect

from tests.builders import DEMO, FIXTURES
from tests.report.page.reader import as_read, screen_of
from tests.timed import Timed
from tracekit.fixes.instructions import Instruction
from tracekit.report import html
from tracekit.report.blocks import Advice, Headline, Row, Screen, Table
from tracekit.report.screens import run as run_screen
from tracekit.vocabulary import categories, step_parts
from tracekit.vocabulary.edits import Edit, Place

WINDOW = {"width": 1280, "height": 800}
CODE = 'if a < b:\n    print("x -> y", `z`)'
FIX = Instruction(
    "keep `loss` small",
    (Edit(Place.SCRIPT, CODE, "after the step"), Edit(Place.ENVIRONMENT, "export A=1")),
    source="train.py:7: total += loss",
    caveats=("it changes the logs",),
    gain="saves 1 GiB",
    cost="a little time",
)
SCREEN = Screen(
    [
        Headline("Memory went 1 -> 2 in `step()`", "error", ["at a.py:1 <- b.py:2"], doubts=["the batch is a guess"]),
        Table([Row("weights", ["1"], category=categories.PARAMETER)]),
        Advice([FIX, Instruction("buy a GPU")]),
    ],
    [Table([Row("hidden row", ["2"])], title="A detail")],
    [f"note {number}" for number in range(5)],
)


@pytest.fixture
def made_up(report, monkeypatch, tmp_path):
    """Opens a page whose screen is `SCREEN`."""
    monkeypatch.setattr(run_screen, "screen", lambda _: SCREEN)
    return lambda **window: report("analyze", Timed().steps().save(tmp_path), **window)


def test_the_header_names_the_command_the_run_the_gpu_and_the_ranks(report):
    header = report("analyze", FIXTURES / "ranks-slow-loader").page.inner_text("header")
    assert all(words in header for words in ("analyze", "ranks-slow-loader", "H100", "4 ranks"))
    assert str(FIXTURES) not in header
    runs = report("diff", FIXTURES / "oom-buckets", FIXTURES / "oom-buckets-fixed").page.locator(".runs span")
    assert runs.all_inner_texts() == ["A oom-buckets", "B oom-buckets-fixed"]


def test_the_first_screen_has_the_verdict_a_picture_and_the_first_edit(report):
    page = report("analyze", DEMO, viewport=WINDOW).page
    assert page.inner_text("h1") == as_read(screen_of(DEMO).answer[0].title)
    for part in ("h1", ".gauge", ".first .edit pre"):
        expect(page.locator(part).first).to_be_in_viewport(ratio=1)


def test_a_slow_job_opens_with_each_ranks_step_and_the_late_one_stands_out(report):
    reader = report("analyze", FIXTURES / "ranks-slow-loader")
    page = reader.page
    assert [name for name, _ in reader.bars(".picture")] == [f"rank {rank}, cuda:0" for rank in range(4)]
    assert page.inner_text(".picture .strong th") == "rank 2, cuda:0"
    loading = reader.box(".picture .strong [title^='data loading']")
    track = reader.box(".picture .strong .track")
    assert loading.right - loading.left > (track.right - track.left) / 2
    assert page.locator("nav a").all_inner_texts() == ["Answer", "Time", "Memory", "Details"]


def test_a_fix_shows_each_of_its_parts_and_its_code_is_copied_as_it_is(made_up):
    page = made_up(permissions=["clipboard-read", "clipboard-write"]).page
    card = page.inner_text(".fix.first").lower()
    parts = [as_read(FIX.claim), FIX.gain, FIX.cost, FIX.source, *FIX.caveats, *(edit.heading for edit in FIX.edits)]
    assert [part for part in parts if part.lower() not in card] == []
    for button, edit in zip(page.get_by_role("button", name="Copy").element_handles(), FIX.edits, strict=True):
        button.press("Enter")
        button.wait_for_selector("text=Copied")
        assert page.evaluate("navigator.clipboard.readText()") == edit.code


def test_code_is_selected_where_there_is_no_clipboard(made_up):
    page = made_up().page
    page.evaluate("delete Navigator.prototype.clipboard")
    page.get_by_role("button", name="Copy").first.click()
    assert page.evaluate("getSelection().toString()") == CODE


def test_a_doubt_stands_beside_the_verdict_and_notes_after_the_third_are_folded(made_up):
    reader = made_up(viewport=WINDOW)
    page, title, doubts = reader.page, reader.box("h1"), reader.box(".doubts")
    assert "the batch is a guess" in page.inner_text(".doubts")
    assert doubts.left > title.right
    assert doubts.top < title.bottom
    assert page.locator(".notes li:visible").all_inner_texts() == SCREEN.notes[:3]
    page.click(".notes summary")
    assert page.locator(".notes li:visible").all_inner_texts() == SCREEN.notes


def test_backticks_become_code_and_arrows_are_drawn(made_up):
    page = made_up().page
    assert page.inner_text("h1") == page.title() == "Memory went 1 → 2 in step()"
    assert page.inner_text("h1 code") == "step()"
    assert page.inner_text(".evidence") == "at a.py:1 ← b.py:2"


@pytest.mark.parametrize(
    "command",
    [
        ("analyze", FIXTURES / "zero2-ranks"),
        ("analyze", FIXTURES / "opt-offload"),
        ("analyze", FIXTURES / "ranks-slow-loader"),
        ("diff", FIXTURES / "time-zero2", FIXTURES / "time-zero2-offload"),
    ],
    ids=["ranks", "offload", "slow", "diff"],
)
def test_nothing_reads_as_a_terminals_text(report, command):
    page = report(*command).page
    page.locator("script, pre, code").evaluate_all("all => all.forEach(one => one.remove())")
    # The profiler's own name for a copy has an arrow in it.
    text = re.sub(r"Memcpy \w+ \(.*?\)", "", page.text_content("main"))
    assert re.findall(r".{0,20}(?:`|->|<-).{0,20}", text) == []
    labels = page.locator("th, td, .label, .legend > span").all_text_contents()
    identifiers = {name for name in (*categories.MEANINGS, *step_parts.PARTS, *step_parts.CAUSES) if "_" in name}
    assert [label for label in labels if label.partition(" ")[0] in identifiers] == []
    assert len(labels) > 100
    assert page.locator("nav a").count() <= 4


def test_the_current_section_is_marked_as_the_page_scrolls(report):
    page = report("analyze", FIXTURES / "ddp-gpt2", viewport=WINDOW).page
    current = page.locator("nav [aria-current]")
    expect(current).to_have_text("Answer")
    for name in ("Time", "Memory", "Details", "Answer"):
        page.evaluate("name => document.getElementById(name).scrollIntoView()", name.lower())
        expect(current).to_have_text(name)


def test_the_arrows_move_among_the_tabs(report):
    page = report("analyze", FIXTURES / "ddp-gpt2").page
    page.get_by_role("tab", name="Time by operator").press("ArrowRight")
    expect(page.get_by_role("tab", name="Idle causes")).to_be_focused()
    assert (page.is_visible("#idle-causes table"), page.is_visible("#time-by-operator table")) == (True, False)


def test_a_notebook_shows_the_answer_and_folds_the_details_without_a_script(browser):
    page = browser.new_page(java_script_enabled=False)
    page.set_content(html.for_notebook(SCREEN))
    assert page.locator(".edit pre").all_inner_texts() == [edit.code for edit in FIX.edits]
    assert (page.locator("script, button").count(), page.locator(".swatch").count()) == (0, 1)
    assert page.is_hidden("text=hidden row")
    page.click("text=A detail")
    assert page.is_visible("text=hidden row")
    page.close()
