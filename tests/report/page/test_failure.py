"""The failed request against its limit: in the first picture, on the timeline and over the segments."""

import pytest

from tests.builders import FIXTURES, GIB, MIB, Snapshot, oom_log
from tests.files import write
from tracekit.report.palette import CATEGORIES, ON_DARK

WHOLE = ".gauge .whole"


def widths(reader, within=WHOLE):
    """The pixels of each piece of the first picture, by its name."""
    pieces = reader.page.locator(f"{within} .track span").evaluate_all(
        "all => all.map(one => [one.title.split(':')[0], one.getBoundingClientRect().width])"
    )
    return dict(pieces)


def figures(reader):
    names, values = (reader.page.locator(f".figures {part}").all_inner_texts() for part in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


@pytest.mark.parametrize(
    ("name", "limit", "drawn"),
    [
        ("oom-fragmentation", "capacity", ["cached", "outside PyTorch"]),
        ("oom-neighbour", "capacity", ["outside PyTorch", "other processes"]),
        ("oom-first-optimizer-step", "capacity", ["outside PyTorch"]),
        ("oom-activations-capped", "memory cap", ["cached"]),
        ("walked-broadcast", "memory cap", ["cached"]),
    ],
)
def test_the_request_crosses_the_limit_in_the_picture_and_on_the_timeline(report, name, limit, drawn):
    reader = report("analyze", FIXTURES / name)
    page, label = reader.page, reader.box(".limit-label")
    line = label.left if "after" in page.get_attribute(".limit-label", "class") else label.right
    assert page.inner_text(".limit-label").startswith(limit)
    assert reader.box(f"{WHOLE} [title^=wanted]").left <= line + 2
    assert reader.box(f"{WHOLE} .beyond").right >= line + 4
    for part in drawn:
        assert part in widths(reader)
        assert part in page.inner_text(".history .legend")
    for _ in ("whole", "zoomed"):
        request, line = reader.box(".chart .request"), reader.box(".chart path.limit").top
        assert request.top + 4 < line <= request.bottom + 1
        page.click("text=Go to the failure")


def test_the_picture_of_a_log_is_to_scale(report, tmp_path):
    middle = "Process 7 has 20.00 GiB memory in use. "
    middle += "Including non-PyTorch memory, this process has 52.00 GiB memory in use. "
    log = oom_log(tmp_path, "16.00 GiB", "40.00 GiB", "8.00 GiB", middle, cached="10.00 GiB")
    reader = report("analyze", log)
    pixels = widths(reader)
    in_gib = {name: round(40 * width / pixels["allocated"], 1) for name, width in pixels.items()}
    expected = {"allocated": 40, "cached": 10, "outside PyTorch": 2, "other processes": 20, "wanted": 16}
    assert in_gib == expected | {"beyond the capacity": 8}
    assert figures(reader) == {"wanted": "16.00 GiB", "free": "8.00 GiB", "short by": "8.00 GiB"}


def test_a_small_request_is_magnified_at_the_same_limit(report, tmp_path):
    reader = report("analyze", oom_log(tmp_path, "200.00 MiB", "79.00 GiB", "150.00 MiB"))
    pixels = widths(reader, ".close-up")
    assert pixels["wanted"] == pytest.approx(4 * pixels["beyond the capacity"], abs=2)
    assert pixels["beyond the capacity"] > 50
    assert reader.box(".close-up .beyond").left == pytest.approx(reader.box(".limit-label").right, abs=1)


def test_a_request_that_fits_is_shown_as_the_segment_that_did_not(report, tmp_path):
    # The allocator serves a request of 1 to 10 MiB from a segment of 20.
    reader = report("analyze", oom_log(tmp_path, "4.00 MiB", "79.00 GiB", "12.00 MiB"))
    assert figures(reader) == {"wanted": "4.0 MiB", "free": "12 MiB", "short by": "8.0 MiB"}
    assert "segment of 20 MiB" in reader.page.inner_text(".picture")


def test_no_limit_is_drawn_that_the_input_does_not_show(report, tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(GIB)
    snapshot.oom(100 * MIB, free=50 * GIB)
    reader = report("analyze", snapshot.save(tmp_path))
    assert reader.page.locator(".limit-label, .beyond, .chart path.limit").count() == 0
    assert figures(reader) == {"wanted": "100 MiB"}
    assert "50.00 GiB free" in reader.page.inner_text(".picture")


def test_a_message_with_only_the_request_gets_no_picture(report, tmp_path):
    log = write(tmp_path, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 12.60 GiB.\n", "job.log")
    page = report("analyze", log).page
    assert "12.60 GiB" in page.inner_text(".verdict")
    assert page.locator(".picture").count() == 0


@pytest.mark.parametrize(("theme", "colours"), [("light", CATEGORIES), ("dark", ON_DARK)], ids=["light", "dark"])
def test_the_segment_map_follows_the_theme_and_is_to_the_requests_scale(report, theme, colours):
    reader = report("analyze", FIXTURES / "oom-fragmentation", color_scheme=theme)
    page = reader.page

    def fill_of(selector):
        fill = page.locator(selector).evaluate("path => getComputedStyle(path).fill")
        return bytes(map(int, fill[4:-1].split(",")))

    assert page.locator("img").count() == 0
    assert fill_of(".segments path:has(title:text-is('parameter tensors'))").hex() == colours["parameter"][1:]
    assert (max(fill_of(".segments .cached")) < 128) == (theme == "dark")
    # This job failed on a second copy of its largest block, which fills the first row.
    request, largest = (
        reader.box(".segments .track span"),
        reader.box(".segments path:has(title:text-is('activations'))"),
    )
    assert (request.left, request.right) == pytest.approx((largest.left, largest.right), abs=1)


def test_a_reading_from_set_up_is_not_drawn_as_the_peak(report):
    assert report("analyze", FIXTURES / "field/setup-reading-as-peak").page.locator(".gauge").count() == 0


def test_the_peak_of_a_job_that_did_not_fail_is_drawn_within_its_cap(report):
    reader = report("analyze", FIXTURES / "limited-by-cap")
    assert reader.page.inner_text(".limit-label").startswith("memory cap")
    assert reader.box(f"{WHOLE} .track span:last-child").right <= reader.box(".limit-label").right


def test_a_plan_that_does_not_fit_is_drawn_past_its_room_and_as_simulated(report):
    reader = report("analyze", FIXTURES / "plan-1")
    assert reader.box(f"{WHOLE} [title^=cached]").left > reader.box(".limit-label").right
    assert all(
        "simulat" in reader.page.inner_text(part).lower() for part in ("header", ".picture", "#memory-over-time")
    )
