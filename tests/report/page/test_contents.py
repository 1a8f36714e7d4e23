"""What a page holds for each kind of input, as a reader meets it in a browser."""

from pathlib import Path

import polars as pl
import pytest
from playwright.sync_api import expect

import tracekit
from tests.builders import FIXTURES, FORWARD, MIB, Snapshot, Trace, oom_log, stack
from tests.files import write
from tests.report.page.captures import failing_evaluation
from tests.report.page.reader import as_read
from tracekit.report.page import sections
from tracekit.report.palette import ACTIVITIES, CATEGORIES
from tracekit.units import format_bytes
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.categories import in_words

MARKUP = "<b id=loose>&amp;<!--"


@pytest.mark.parametrize("budget", [sections.TIMELINE_BYTES, 12000], ids=["whole", "thinned"])
def test_a_click_shows_what_the_library_says_was_alive(report, monkeypatch, tmp_path, budget):
    monkeypatch.setattr(sections, "TIMELINE_BYTES", budget)
    (folder := tmp_path / "run").symlink_to(FIXTURES / "oom-fragmentation")
    reader, analysis = report("analyze", folder), tracekit.analyze(folder)
    page = reader.page
    assert page.locator(".advice").first.bounding_box()["y"] < reader.chart.bounding_box()["y"]
    assert ("Thinned" in page.inner_text(".history")) == (budget == 12000)
    assert reader.instant.endswith("forward pass 2 (the failure)")
    at_failure = reader.sizes()

    reader.click(0.4)
    alive = analysis.live_at(reader.event)
    sizes = alive.group_by("category").agg(pl.sum("size")).iter_rows()
    assert reader.sizes() == {in_words(category): size for category, size in sizes} != at_failure
    assert format_bytes(alive["size"].sum()) in page.inner_text(".tip")
    for by, name in (("module", "layer 1"), ("stack", alive["site"].drop_nulls()[0])):
        page.click(f"[data-by={by}]")
        assert sum(row.bytes["size"] for row in reader.rows() if not row.depth) == alive["size"].sum()
        assert as_read(name) in reader.names()


def test_activities_are_bands(report, tmp_path):
    reader = report("analyze", failing_evaluation().save(tmp_path))
    band = reader.pixels(ACTIVITIES[Activity.EVALUATION])
    training = reader.pixels(ACTIVITIES[Activity.TRAINING], (0.07, 0.3))
    assert {y for _, y in band} <= {y for _, y in training}
    assert min(x for x, _ in band) > max(x for x, _ in training)
    assert "evaluation" in reader.instant
    assert "step" not in reader.instant
    reader.click(0.2)
    assert "training, step" in reader.instant


def test_the_culprits_blocks_are_hatched_and_can_be_listed_alone(report):
    folder = FIXTURES / "oom-logits"
    reader, oom = report("analyze", folder), tracekit.analyze(folder).to_dict()["devices"][0]["oom"]
    assert "the culprit" in reader.page.inner_text(".history")
    everything, blamed = reader.sizes(), {name: size for name, size in reader.sizes("culprit").items() if size}
    assert 0 < sum(blamed.values()) < sum(everything.values()) == oom["live_bytes"]
    assert len(reader.pixels("#ffffff")) > 100  # Only the hatching is painted in the paper's colour.
    before = len(reader.pixels(CATEGORIES["activation"]))
    reader.page.click("text=Only the culprit")
    assert reader.sizes() == blamed
    assert 0 < len(reader.pixels(CATEGORIES["activation"])) < before
    assert reader.boxes()[0].title.startswith(f"the culprit: {format_bytes(sum(blamed.values()))}")


def test_names_stay_text(report, tmp_path):
    trace = Trace()
    with trace.span(f"nn.Module: </script>{MARKUP}", "python_function"):
        trace.alloc(MIB, f"aten::</script>{MARKUP}", tracked=True)
    reader = report("analyze", trace.save(tmp_path))
    for by in ("module", "stack"):
        reader.page.click(f"[data-by={by}]")
        assert MARKUP in reader.names()[0]
        assert MARKUP in reader.boxes()[1].title
    assert all(MARKUP in reader.page.text_content(f"{part} tbody") for part in ("#memory-by-operator", "#modules"))
    reader.page.fill(".alive input", "(</script>[")
    assert reader.page.locator("#loose").count() == len(reader.rows()) == 0


def test_a_page_carries_the_licence_of_the_library_in_it(report, tmp_path):
    (licence,) = Path(tracekit.__file__).parent.glob("report/assets/vendor/*.LICENSE.txt")
    assert licence.read_text() in report("analyze", oom_log(tmp_path)).page.content()


def test_a_log_alone_has_a_verdict_and_no_timeline(report, tmp_path):
    page = report("analyze", oom_log(tmp_path)).page
    assert page.title().startswith("Out of memory")
    assert page.locator(".chart").count() == 0
    expect(page.locator(".figures div", has_text="wanted")).to_contain_text("1.00 GiB")


def test_a_snapshot_without_a_history_lists_its_blocks(report, tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(2 * MIB, FORWARD)
    snapshot.alloc(MIB)
    snapshot.entries.clear()
    reader = report("analyze", snapshot.save(tmp_path), address="by=stack")
    assert reader.instant == "3.0 MiB alive at the dump"
    assert reader.chart.is_hidden()
    reader.page.fill(".alive input", "module.py")
    assert reader.page.inner_text(".alive .hint") == "1 match; size in all: 2.0 MiB"


def test_a_graph_profile_has_a_timeline_of_nodes(report, tmp_path):
    csv = "node,memory,delta,max_mem\nprimals_1,1000,0,1000\nmm,3000,2000,5000\n<i>,2500,-500,3000\n"
    reader = report("analyze", write(tmp_path, csv, "graph.csv"))
    assert reader.instant.endswith("alive at node mm (the peak)")
    assert reader.sizes() == {"older than the capture": 1000, "activations": 2000, "temporaries": 2000}
    reader.press("ArrowRight")
    assert reader.instant.endswith("at node <i>")
    rises = [(row.name, row.bytes["rise"]) for row in reader.rows("#nodes")]
    assert rises == [("primals_1", 0), ("mm", 4000), ("<i>", 0)]


def test_the_rich_display_escapes_names(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(512, stack(f"/job/{MARKUP}.py:forward") + FORWARD)
    markup = snapshot.analyze(tmp_path)._repr_html_()
    assert "&lt;b id=loose&gt;&amp;amp;&lt;!--" in markup
    assert MARKUP not in markup


def test_a_category_of_the_users_own_is_drawn_and_counted(report, tmp_path, cli):
    snapshot = Snapshot()
    snapshot.alloc(MIB, stack("/job/cache.py:update") + FORWARD)
    (tmp_path / "rules.toml").write_text('[[rule]]\nname="a"\ncategory="my_cache"\nfunction="update"')
    given = snapshot.save(tmp_path), "--rules", tmp_path / "rules.toml"
    assert report("analyze", *given, "--plot", tmp_path / "p.svg").names() == ["my_cache"]
    cli("export", *given, "--perfetto", "-o", tmp_path / "p.json")
    assert all("my_cache" in (tmp_path / name).read_text() for name in ("p.svg", "p.json"))
