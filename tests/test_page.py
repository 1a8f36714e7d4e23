"""The HTML report, as a reader meets it in a browser."""

import os
import shutil

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

import tracekit
from tests.builders import FIXTURES, FORWARD, MIB, Snapshot, Trace, oom_log, stack
from tracekit.report import page as report_page
from tracekit.units import format_bytes

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<b id=loose>&amp;<!--"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("TRACEKIT_REQUIRE_BROWSER") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def report(browser, tmp_path, cli):
    """Opens a command's page. Any message on the console, or any request for another file, fails the test."""
    page, path, troubles = browser.new_page(offline=True), tmp_path / "report.html", []
    page.on("console", lambda message: troubles.append(message.text))
    page.on("pageerror", troubles.append)
    page.on("request", lambda sent: sent.url.startswith((path.as_uri(), "data:")) or troubles.append(sent.url))

    def opened(*arguments):
        assert cli(*arguments, "--html", path).exit_code == 0
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield opened
    page.close()
    assert troubles == []


def cells(page, within, column):
    return page.locator(f"{within} tbody td:nth-child({column})").all_inner_texts()


def alive_bytes(page, column):
    titles = page.locator(f".alive tbody td:nth-child({column})").evaluate_all("all => all.map(cell => cell.title)")
    return [int(title.split()[0].replace(",", "")) for title in titles]


def chosen_event(page):
    return int(page.inner_text(".instant").split("event ")[1].split(", ")[0].replace(",", ""))


@pytest.mark.parametrize("budget", [report_page._TIMELINE_BYTES, 9000], ids=["whole", "thinned"])
def test_a_click_shows_what_the_library_says_was_alive(report, monkeypatch, budget):
    monkeypatch.setattr(report_page, "_TIMELINE_BYTES", budget)
    folder = FIXTURES / "oom-fragmentation"
    page, analysis = report("analyze", folder), tracekit.analyze(folder)
    assert page.inner_text("main").startswith("Out of memory in forward pass 2")
    assert page.locator(".advice").first.bounding_box()["y"] < page.locator("canvas").bounding_box()["y"]
    assert ("Thinned" in page.inner_text(".legend")) == (budget == 9000)
    assert "(the failure)" in page.inner_text(".instant")
    at_failure = alive_bytes(page, 2)

    page.click("canvas", position={"x": 500, "y": 200})
    alive = analysis.live_at(chosen_event(page))
    by_category = dict(zip(cells(page, ".alive", 1), alive_bytes(page, 2), strict=True))
    assert by_category == dict(alive.group_by("category").agg(pl.sum("size")).iter_rows())
    assert list(by_category.values()) != at_failure
    assert format_bytes(alive["size"].sum()) in page.inner_text(".tip")
    for by, name in (("module", "layer 1"), ("stack", alive["site"].drop_nulls()[0])):
        page.click(f"[data-by={by}]")
        assert sum(alive_bytes(page, 3)) == alive["size"].sum()
        assert name in cells(page, ".alive", 1)
    page.locator(".alive summary").first.click()
    expect(page.locator(".alive .own").first).to_contain_text("/train/")


def test_zooming_sorting_and_filtering(report):
    page = report("analyze", FIXTURES / "mlp-plain/rank0.trace.json.gz")

    def events_across():
        found = []
        for x in (200, 900):
            page.click("canvas", position={"x": x, "y": 200})
            found.append(chosen_event(page))
        return found[1] - found[0]

    whole, box = events_across(), page.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + 400, box["y"] + 200)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 200)
    page.mouse.up()
    assert 0 < events_across() < whole / 4
    event = chosen_event(page)
    page.keyboard.press("ArrowLeft")
    assert chosen_event(page) == event - 1
    page.click("text=Show all")
    assert events_across() == whole

    for descending in (True, False):
        page.click("#operators th >> text=calls")
        calls = [int(count) for count in cells(page, "#operators", 2)]
        assert calls == sorted(calls, reverse=descending)
    names = cells(page, "#operators", 1)
    page.fill("#operators input", "LINEAR")
    assert cells(page, "#operators", 1) == [name for name in names if "linear" in name] != []


def test_names_stay_text_and_each_rank_has_its_timeline(report, tmp_path):
    for rank in (0, 1):
        trace = Trace(distributedInfo={"rank": rank})
        with trace.span(f"nn.Module: </script>{MARKUP}", "python_function"):
            trace.alloc((2 - rank) * MIB, f"aten::</script>{MARKUP}", tracked=True)
        trace.save(tmp_path, f"rank{rank}.json")
    page = report("analyze", tmp_path, "--jobs", 1)
    for by in ("module", "stack"):
        page.click(f"[data-by={by}]")
        assert MARKUP in cells(page, ".alive", 1)[0]
    assert all(MARKUP in page.inner_text(part) for part in ("#operators", "#modules"))
    assert page.locator("#loose").count() == 0
    page.select_option("select", "rank 1, cuda:0")
    expect(page.locator(".instant")).to_contain_text("1.0 MiB alive")


def test_a_diff_has_its_waterfall_and_both_timelines(report):
    page = report("diff", FIXTURES / "oom-buckets", FIXTURES / "oom-buckets-fixed")
    assert page.inner_text("main").startswith("Peak memory 2.77 -> 1.67 GiB")
    assert page.locator("img").evaluate("picture => picture.naturalWidth") > 0
    assert [text[:8] for text in page.locator(".instant").all_inner_texts()] == ["2.77 GiB", "1.67 GiB"]
    assert cells(page, "#categories", 1)[0] == "comm_buffer"


def test_a_log_alone_has_a_verdict_and_no_timeline(report, tmp_path):
    page = report("analyze", oom_log(tmp_path))
    assert page.title().startswith("Out of memory")
    assert page.locator("canvas").count() == 0


def test_a_snapshot_without_a_history_lists_its_blocks(report, tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(2 * MIB, FORWARD)
    snapshot.alloc(MIB)
    snapshot.entries.clear()
    page = report("analyze", snapshot.save(tmp_path))
    assert page.inner_text(".instant") == "3.0 MiB alive at the dump"
    assert page.locator("canvas").is_hidden()
    page.click("[data-by=stack]")
    page.fill(".alive input", "_call_impl")
    assert page.inner_text(".alive .hint") == "1 of 2 rows; the matches hold 2.0 MiB"


def test_the_rich_display_escapes_names(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(512, stack(f"/job/{MARKUP}.py:forward") + FORWARD)
    markup = snapshot.analyze(tmp_path)._repr_html_()
    assert "&lt;b id=loose&gt;&amp;amp;&lt;!--" in markup
    assert MARKUP not in markup


def test_a_category_of_the_users_own_is_drawn_and_counted(report, tmp_path, cli):
    snapshot = Snapshot()
    snapshot.alloc(MIB, stack("/job/cache.py:update") + FORWARD)
    (tmp_path / "rules.toml").write_text('[[rule]]\nname="a"\ncategory="kv_cache"\nfunction="update"')
    given = snapshot.save(tmp_path), "--rules", tmp_path / "rules.toml"
    page = report("analyze", *given, "--plot", tmp_path / "p.svg")
    assert cells(page, ".alive", 1) == ["kv_cache"]
    cli("export", *given, "--perfetto", "-o", tmp_path / "p.json")
    assert all("kv_cache" in (tmp_path / name).read_text() for name in ("p.svg", "p.json"))
