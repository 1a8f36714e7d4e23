"""The timeline under the pointer and the keyboard, in any theme and any window."""

import pytest

from tests.builders import FIXTURES, GIB, MIB, Snapshot
from tests.report.page.captures import small_last_straw
from tracekit.report.palette import CATEGORIES, ON_DARK

RANKS = "analyze", FIXTURES / "zero2-ranks"
FAILURE = "analyze", FIXTURES / "oom-logits"


def test_a_drag_zooms_and_a_double_click_leaves_the_instant_alone(report):
    reader = report(*RANKS)

    def events_across():
        found = []
        for share in (0.2, 0.8):
            reader.click(share)
            found.append(reader.event)
        return found[1] - found[0]

    whole = events_across()
    reader.drag(0.4, 0.5)
    assert 0 < events_across() < whole / 4
    chosen = reader.event
    reader.click(0.3, click_count=2)
    assert reader.event == chosen
    assert events_across() == whole


def test_a_finger_zooms_sideways_and_scrolls_the_page_upwards(report):
    reader = report(*RANKS, has_touch=True)
    reader.chart.scroll_into_view_if_needed()
    box, screen = reader.chart.bounding_box(), reader.page.context.new_cdp_session(reader.page)

    def swipe(right, down):
        for step in range(6):
            point = {"x": box["x"] + 300 + step * right / 5, "y": box["y"] + 250 + step * down / 5}
            kind = "touchMove" if step else "touchStart"
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    swipe(200, 0)
    reader.page.wait_for_url("**from=*")
    zoomed, scrolled = reader.address, reader.page.evaluate("scrollY")
    swipe(20, -150)
    reader.page.wait_for_function("before => scrollY > before", arg=scrolled)
    assert reader.address == zoomed


def test_a_pixel_of_many_events_stands_for_the_highest(report, tmp_path):
    snapshot = Snapshot()
    for count in range(4000):
        snapshot.free(snapshot.alloc(GIB if count == 1501 else MIB))
    reader = report("analyze", snapshot.save(tmp_path), viewport={"width": 500, "height": 700})
    reader.press("Home")
    assert reader.instant.startswith("0 B alive")
    mark = reader.chart.locator("path.peak").evaluate("mark => Math.floor(mark.getBBox().x)")
    reader.chart.click(position={"x": mark, "y": 250})
    assert reader.instant.startswith("1.00 GiB alive")


def test_zooming_rescales_the_axis_until_a_small_request_shows(report, tmp_path):
    reader = report("analyze", small_last_straw().save(tmp_path))

    def request_height():
        return float(reader.chart.locator(".request").get_attribute("height"))

    assert 0 < request_height() < 10
    reader.press("+", "+", "+")
    assert request_height() > 60
    assert "The axis starts at 60." in reader.page.inner_text(".history")


def test_the_keyboard_crosses_a_step_in_a_few_presses(report):
    reader = report(*RANKS)
    reader.press("Home", "Shift+PageDown", "Shift+PageDown")
    assert reader.instant.endswith("step 2, forward pass 2")
    start = reader.event
    reader.press("PageDown")
    assert reader.instant.endswith("step 2, backward pass 2")
    reader.press("PageUp", "Shift+ArrowRight")
    assert reader.event == start + 1
    reader.press(*["ArrowRight"] * 15)
    assert "step 3" in reader.instant
    reader.press("p")
    assert reader.instant.endswith("(the peak)")


def test_the_view_follows_the_keyboard(report):
    reader = report(*RANKS, address="from=100&to=200&at=150")
    reader.press("End")
    reader.page.wait_for_url("**at=4*")
    assert int(reader.address["from"]) <= reader.event < int(reader.address["to"]) == int(reader.address["from"]) + 100


def lightness(colour):
    return sum(float(part) for part in colour[colour.index("(") + 1 : -1].split(",")[:3]) / 3 / 255


def test_a_dark_theme_reaches_the_text_the_chart_and_the_swatches(report):
    reader = report(*RANKS, color_scheme="dark")
    paper, ink = reader.page.evaluate("['backgroundColor', 'color'].map(key => getComputedStyle(document.body)[key])")
    assert lightness(paper) < 0.2 < 0.8 < lightness(ink)
    assert reader.pixels(ON_DARK["parameter"])
    assert not reader.pixels(CATEGORIES["parameter"])
    swatches = reader.page.locator("span:text-is('parameter tensors') .swatch, td:text-is('parameter tensors') .swatch")
    colours = set(swatches.evaluate_all("all => all.map(one => getComputedStyle(one).backgroundColor)"))
    assert colours == {f"rgb{tuple(bytes.fromhex(ON_DARK['parameter'][1:]))}"}
    reader.page.emulate_media(color_scheme="light")
    assert reader.pixels(CATEGORIES["parameter"])


def test_forced_colours_keep_lines_and_swatches(report):
    reader = report(*RANKS, color_scheme="dark", forced_colors="active")
    swatches = reader.page.locator(".alive .swatch").evaluate_all(
        "all => all.map(one => getComputedStyle(one).backgroundColor)"
    )
    assert len(set(swatches)) == len(swatches) > 5
    # The line of reserved memory crosses the chart in the system's own white.
    crossed = 0.4 * reader.chart.bounding_box()["width"]
    assert len({x for x, _ in reader.pixels("#ffffff", (0.5, 0.9))}) > 0.9 * crossed


@pytest.mark.parametrize("command", [RANKS, FAILURE], ids=["ranks", "failure"])
def test_nothing_leaves_a_narrow_window(report, command):
    reader = report(*command, address="by=stack", viewport={"width": 340, "height": 700})
    for share in (0.25, 0.49, 0.51, 0.95):
        reader.click(share)
        tip = reader.page.locator(".tip").bounding_box()
        assert 0 <= tip["x"] < tip["x"] + tip["width"] <= 340
    reader.open_every_fold()
    assert reader.page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_line_number_stays_with_its_file_in_a_narrow_window(report):
    reader = report(
        "analyze", FIXTURES / "oom-fragmentation", address="by=stack", viewport={"width": 400, "height": 700}
    )
    reader.open_every_fold()
    lines_of_each_place = reader.page.evaluate(
        r"""() => {
            const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), found = [];
            while (texts.nextNode()) {
                for (const match of texts.currentNode.data.matchAll(/\w+\.py:\d+/g)) {
                    const range = new Range();
                    range.setStart(texts.currentNode, match.index);
                    range.setEnd(texts.currentNode, match.index + match[0].length);
                    found.push(new Set([...range.getClientRects()].map(({ top }) => top)).size);
                }
            }
            return found;
        }"""
    )
    assert len(lines_of_each_place) > 20
    assert max(lines_of_each_place) == 1


def test_going_to_the_failure_zooms_and_the_axis_ends_at_the_last_event(report):
    reader = report(*FAILURE)
    failure = reader.event
    reader.press("End")
    last = reader.event
    reader.click(0.2)
    reader.page.click("text=Go to the failure")
    first, stop = int(reader.address["from"]), int(reader.address["to"])
    assert first <= reader.event == failure < stop <= last + 1
    assert stop - first < last / 4
    ticks = reader.chart.locator(".events text").all_text_contents()
    assert first <= max(int(tick.replace(",", "")) for tick in ticks) <= last


@pytest.mark.parametrize("width", [400, 1280])
def test_the_peak_and_the_failure_each_have_a_label_at_their_own_mark(report, tmp_path, width):
    snapshot = Snapshot()
    for line in range(100):
        snapshot.free(snapshot.alloc(GIB if line == 85 else MIB))
    snapshot.oom(2 * GIB)
    reader = report("analyze", snapshot.save(tmp_path), viewport={"width": width, "height": 700})
    peak, failure = reader.box("text.peak"), reader.box("text.failure")
    assert reader.chart.locator("text.peak").text_content() == "peak 1.00 GiB"
    assert peak.right == pytest.approx(reader.box("path.peak").left, abs=8)
    assert failure.right == pytest.approx(reader.box("path.failure").left, abs=8)
    assert peak.right < reader.box("path.failure").left
    assert failure.bottom <= peak.top
