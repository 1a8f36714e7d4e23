"""The page's tables: their trees, their filters, and their agreement with the verdict."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from tests.builders import BACKWARD, CALL, FIXTURES, FORWARD, MIB, Snapshot, stack
from tests.report.page.captures import layered_trace
from tests.report.page.reader import children_of
from tests.timed import timed, timer_log
from tracekit.report.html import asset
from tracekit.units import format_bytes, format_ms

DDP = "analyze", FIXTURES / "ddp-gpt2"
TIMED = "analyze", FIXTURES / "time-zero2-offload"


def test_a_module_sums_what_is_under_it(report, tmp_path):
    reader = report("analyze", layered_trace().save(tmp_path), address="by=module")
    for within, column in ((".alive", "size"), ("#modules", "allocated")):
        reader.open_every_row(within)
        families = {parent.name: (parent, children) for parent, children in children_of(reader.rows(within))}
        for parent, children in families.values():
            assert parent.bytes[column] == sum(child.bytes[column] for child in children)
        assert families["Model_0"][0].bytes[column] == 12 * 7 * MIB
    layer = {parent.name: children for parent, children in children_of(reader.rows())}
    assert [row.name for row in layer["decoder layer 2 (DecoderLayer_1)"]] == ["MLP_1", "Norm_1"]


def test_a_real_models_times_add_up_with_each_modules_own_code(report):
    reader = report(*DDP)
    reader.open_every_row("#modules")
    rows = reader.rows("#modules")
    assert "(its own code)" in [row.name for row in rows]
    for parent, children in children_of(rows):
        assert parent.bytes["allocated"] == sum(child.bytes["allocated"] for child in children)
        times = [float(child.text["GPU (ms)"]) for child in children]
        assert float(parent.text["GPU (ms)"]) == pytest.approx(sum(times), abs=0.005 * (len(times) + 1))


@pytest.mark.parametrize(
    ("typed", "summary"),
    [
        ("Layer_1", "1 match; size in all: 7.0 MiB"),
        ("layer 1", "1 match; size in all: 7.0 MiB"),
        ("mlp", "12 matches; size in all: 48 MiB"),
        ("Layer_11 linear", "2 matches; size in all: 4.0 MiB"),
        ("3.0 MiB", "12 matches; size in all: 36 MiB"),
    ],
)
def test_a_filter_matches_whole_numbers_and_counts_nothing_twice(report, tmp_path, typed, summary):
    page = report("analyze", layered_trace().save(tmp_path), address="by=module").page
    page.fill(".alive input", typed)
    assert page.inner_text(".alive .hint") == summary


def test_modules_are_named_outside_the_traced_steps_and_said_to_be_inferred(report):
    reader = report(*DDP, address="by=module")

    def at_the_end_of_forward(step):
        reader.press("Home", *["Shift+PageDown"] * step, "PageDown", "Shift+ArrowLeft")
        assert re.search(f"step {step}.*, forward", reader.instant)
        reader.page.fill(".alive input", "GPT2MLP")
        return [(row.name, row.bytes["size"]) for row in reader.rows() if row.name.startswith("GPT2MLP")]

    traced = at_the_end_of_forward(3)
    assert "inferred" not in reader.page.inner_text(".explorer .remark")
    assert at_the_end_of_forward(2) == traced != []
    assert "outside the trace" in reader.page.inner_text(".explorer .remark")
    # The trace's strip is the second, and covers the last of three steps.
    strip = [x for x, y in reader.pixels("#eaeef2") if y == 21]
    assert 0.65 < min(strip) / reader.chart.bounding_box()["width"] < 0.75


def test_the_verdicts_layer_has_its_name_in_both_trees(report, tmp_path):
    trace = layered_trace(5)
    reader = report("analyze", trace.save(tmp_path), address="by=module")
    assert "decoder layer 5" in reader.page.title()
    for within in (".alive", "#modules"):
        assert "decoder layer 5 (DecoderLayer_4)" in reader.names(within)


def test_the_table_of_steps_numbers_them_as_the_timeline_does(report, tmp_path):
    # Of this job's three steps, the trace saw the last.
    assert [row.text["step"] for row in report(*DDP).rows("#steps")] == ["3"]
    without_a_timeline = report("analyze", timed().save(tmp_path))
    assert without_a_timeline.names("#steps") == ["ProfilerStep#3", "ProfilerStep#4", "ProfilerStep#5"]


def test_a_step_has_the_same_names_on_the_timeline_and_in_the_table(report):
    reader = report("analyze", FIXTURES / "ranks-pauses")
    steps = [(row.text["step"], row.text["in the trace"]) for row in reader.rows("#steps")]
    assert steps == [(str(number), f"ProfilerStep#{number + 2}") for number in (1, 2, 3, 4)]
    reader.press("End")
    for number, name in reversed(steps):
        reader.press("Shift+PageUp")
        assert f"step {number} ({name})" in reader.instant


def test_a_read_has_one_cost_in_the_finding_and_in_the_tables(report, tmp_path):
    def work(trace):
        for _ in range(10):
            trace.kernel(0.5)
            trace.at(trace.now - 0.1, 0.2, "aten::item")
            trace.at(trace.now - 0.05, 0.1, "cudaStreamSynchronize", "cuda_runtime")
            trace.idle(0.1)
            for _ in range(19):
                trace.host("aten::view", 0.1)

    reader = report("analyze", timed(work).save(tmp_path))
    # After each of the ten reads the GPU idles for 2 ms, nearly all of it while the host is in another operator.
    by_operator = [row.text["per step (ms)"] for row in reader.rows("#time-by-operator") if row.name == "aten::item"]
    by_cause = [row.text["idle (ms)"] for row in reader.rows("#idle-causes") if row.text["operator"] == "aten::item"]
    assert by_operator == by_cause == ["20.00"]
    assert format_ms(20) in reader.page.locator(".evidence li", has_text=".item()").text_content()


def test_a_log_has_its_timers_in_words_and_no_table_of_operators(report, tmp_path):
    reader = report("analyze", timer_log(tmp_path / "job.log"))
    assert [name for name, _ in reader.bars("#step-time-by-part")] == ["backward pass", "forward pass", "optimizer"]
    assert reader.page.locator("#time-by-operator").count() == 0


def test_a_filter_matches_only_what_the_table_shows(report, tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(2 * MIB, FORWARD[:1] + stack("~/library/blocks.py:user_hook:175") + CALL)
    snapshot.alloc(5 * MIB, BACKWARD)
    reader = report("analyze", snapshot.save(tmp_path), address="by=stack")
    reader.page.fill(".alive input", "user")
    assert reader.rows() == []
    reader.page.fill(".alive input", "blocks.py:175")
    assert [row.bytes["size"] for row in reader.rows()] == [2 * MIB]
    assert reader.page.locator(".alive .frames li").all_inner_texts() == ["user_hook  library/blocks.py:175"]


def test_idle_time_is_divided_and_the_gpus_work_is_listed(report, tmp_path):
    def work(trace):
        trace.collective(30)
        for _ in range(200):
            trace.host("aten::view", 0.1)

    reader = report("analyze", timed(work).save(tmp_path))
    assert reader.bars("#step-time-by-part")[2:] == [
        ("GPU idle", "20.0 ms, 13.3%"),
        ("launching kernels", "20.0 ms, 13.3%"),
    ]
    idle = reader.rows("#idle-causes")[0].text
    assert (idle["cause"], idle["operator"], round(float(idle["idle (ms)"]))) == ("launching kernels", "aten::view", 20)
    assert sum(float(row.text["runs (ms)"]) for row in reader.rows("#kernels") if row.name == "gemm") == 100
    assert [(row.name, row.text["runs (ms)"]) for row in reader.rows("#collectives")] == [("all_reduce", "30.00")]
    path = [float(row.text["critical (ms)"]) for row in reader.rows("#critical-path")]
    assert sum(path) == pytest.approx(150, abs=0.05)


def test_a_site_of_the_flame_graph_is_found_by_the_filter(report):
    reader = report("analyze", FIXTURES / "oom-fragmentation")
    (box,) = (box for box in reader.boxes() if box.title.startswith("modeling_llama.py:175"))
    reader.page.fill(".alive input", "modeling_llama.py:175")
    category, site = reader.rows()
    assert category.name == "activations"
    assert box.title.startswith(f"{site.name}: {site.text['size']}")


def test_a_line_has_one_size_and_the_largest_holder_needs_no_stack(report, tmp_path):
    snapshot = Snapshot()
    for caller, size in ((20, 2 * MIB), (21, 3 * MIB), (21, 3 * MIB)):
        snapshot.alloc(size, FORWARD[:1] + stack(f"~/library/blocks.py:forward:{caller}") + CALL)
    snapshot.alloc(20 * MIB, BACKWARD)
    reader = report("analyze", snapshot.save(tmp_path), address="by=stack")
    listed = [("(no Python stack)", "20 MiB"), ("model.py:7", "8.0 MiB")]
    assert all(size in reader.page.locator("#details tr", has_text=site).text_content() for site, size in listed)
    assert [(row.name, row.text["size"]) for row in reader.rows()] == listed
    reader.open_every_row()
    assert [(row.name, row.bytes["size"]) for row in reader.rows() if row.depth] == [
        ("through forward  blocks.py:21", 6 * MIB),
        ("through forward  blocks.py:20", 2 * MIB),
    ]


def test_an_operator_has_the_time_that_the_verdict_gives_it(report):
    reader, time = report(*TIMED), tracekit.analyze(TIMED[1]).to_dict()["devices"][0]["time"]
    rows = reader.rows("#time-by-operator")
    assert sum(float(row.text["per step (ms)"]) for row in rows) == pytest.approx(
        time["step_ms"], abs=0.005 * len(rows)
    )
    assert f"{rows[0].name} {float(rows[0].text['per step (ms)']):.0f} ms" in reader.page.text_content("main")
    assert not [title for title in reader.rows("#memory-by-operator")[0].text if "ms" in title]


@pytest.mark.parametrize(
    "command",
    [
        DDP,
        TIMED,
        ("analyze", FIXTURES / "zero2-ranks"),
        ("diff", FIXTURES / "time-zero2", FIXTURES / "time-zero2-offload"),
    ],
    ids=["modules", "times", "ranks", "diff"],
)
def test_every_column_is_defined_under_its_table(report, command):
    tables = report(*command).page.locator(".frame, .alive").all()
    assert len(tables) > 2
    for table in tables:
        assert table.locator("th").all_text_contents() == table.locator("dt").all_text_contents() != []
        assert all(meaning.endswith(".") for meaning in table.locator("dd").all_text_contents())


def test_sorting_goes_both_ways_and_returns_to_the_top(report):
    reader = report(*DDP)
    reader.open_tab("Memory by operator")
    scroller = reader.page.locator("#memory-by-operator .scroll")
    for descending in (True, False):
        assert scroller.evaluate("box => { box.scrollTop = 200; return box.scrollTop; }") > 0
        reader.page.locator("#memory-by-operator th >> text=calls").press("Enter")
        calls = [int(row.text["calls"]) for row in reader.rows("#memory-by-operator")]
        assert calls == sorted(calls, reverse=descending)
        assert scroller.evaluate("box => box.scrollTop") == 0
        assert reader.page.evaluate("document.activeElement.textContent") == "calls"


def test_an_open_stack_stays_open_as_the_instant_moves(report):
    reader = report("analyze", FIXTURES / "zero2-ranks", address="by=stack")
    reader.page.locator(".alive button", has_text="train.py:96").first.press("Enter")
    frames = reader.page.inner_text(".alive .frames")
    assert "train.py:96" in reader.page.locator(".alive .frames .own").first.inner_text()
    reader.press("ArrowRight", "ArrowRight")
    assert reader.page.inner_text(".alive .frames") == frames


def test_the_page_words_a_size_as_the_terminal_does(browser):
    page = browser.new_page()
    page.add_script_tag(content=asset("script/format.js").replace("export ", ""))
    # Multiples of a power of two end in exact halves, which the two languages round differently.
    sizes = st.builds(lambda count, power: count << power, st.integers(-999, 999), st.integers(0, 30))

    @given(st.lists(sizes, min_size=30))
    def check(sizes):
        assert page.evaluate("sizes => sizes.map(formatBytes)", sizes) == [format_bytes(size) for size in sizes]

    check()
    page.close()
