import subprocess
import sys
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

import tracekit
from tests.builders import FIXTURES, GIB, Snapshot, Trace, first_device, oom_log
from tests.report.page.captures import failing_evaluation
from tracekit.report.palette import ON_DARK, colour_of
from tracekit.report.plots import bars, timeline
from tracekit.vocabulary.categories import MEANINGS, in_words

FAILED, FIXED = FIXTURES / "oom-buckets", FIXTURES / "oom-buckets-fixed"


@pytest.fixture(scope="module")
def failed():
    return tracekit.analyze(FAILED)


@pytest.fixture
def ax():
    return Figure().subplots()


def legend(ax):
    found = ax.get_legend()
    return {text.get_text(): handle for text, handle in zip(found.get_texts(), found.legend_handles, strict=True)}


def words(svg):
    """matplotlib draws text as paths, each after a comment that spells it."""
    ElementTree.parse(svg)
    return svg.read_text()


def test_a_thinned_timeline_reaches_the_peak_and_marks_the_failure(failed, ax, monkeypatch):
    monkeypatch.setattr(timeline, "_STRETCHES", 5)
    assert failed.plot_timeline(ax) is ax
    stacked = max(path.vertices[:, 1].max() for band in ax.collections for path in band.get_paths())
    assert stacked == pytest.approx(first_device(failed)["peak"]["bytes"] / GIB)
    assert ax.get_ylabel() == "GiB"
    assert {"reserved", "memory cap 3.91 GiB", "forward", "backward"} <= set(legend(ax))
    assert {"peak 2.77 GiB; out of memory: wanted 1.86 GiB", " step 1"} <= {text.get_text() for text in ax.texts}


def test_the_time_axis_is_in_seconds(failed, ax):
    times = failed.timeline["time_ns"]
    assert failed.plot_timeline(ax, x="time").get_xlim()[1] == pytest.approx((times[-1] - times[0]) / 1e9, rel=0.03)


@pytest.mark.parametrize("plot", ["plot_timeline", "plot_segments", "plot_ranks"])
def test_a_category_has_one_colour_everywhere(failed, ax, plot):
    handles = legend(getattr(failed, plot)(ax))
    shown = {name: handles[in_words(name)] for name in MEANINGS if in_words(name) in handles}
    assert "comm_buffer" in shown
    assert all(to_hex(handle.get_facecolor()) == colour_of(name) for name, handle in shown.items())


# Full deficiencies of each kind, on linear RGB (Machado, Oliveira and Fernandes, 2009).
@pytest.mark.parametrize(
    "vision",
    [
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
        [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
    ],
    ids=["typical", "protan", "deutan", "tritan"],
)
@pytest.mark.parametrize("theme", [{}, ON_DARK], ids=["light", "dark"])
def test_colours_stay_apart_for_colour_blind_readers(vision, theme):
    def lab(category):
        seen = np.clip(np.array(vision) @ np.array(to_rgb(theme.get(category, colour_of(category)))) ** 2.2, 0, 1)
        x, y, z = np.cbrt(np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]]) @ seen)
        return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])

    assert [pair for pair in combinations(MEANINGS, 2) if np.linalg.norm(lab(pair[0]) - lab(pair[1])) < 12] == []


def test_the_waterfall_runs_from_one_peak_to_the_other(failed, ax):
    fixed = tracekit.analyze(FIXED)
    first, *steps, last = tracekit.diff(failed, fixed).plot_memory(ax).patches
    peaks = [first_device(run)["peak"]["bytes"] / GIB for run in (failed, fixed)]
    assert [first.get_width(), last.get_width()] == pytest.approx(peaks)
    assert first.get_width() + sum(step.get_width() for step in steps) == pytest.approx(peaks[1])
    assert ax.get_yticklabels()[1].get_text() == "communication buffers"


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_ranks_stand_side_by_side(tmp_path, ax, count, monkeypatch):
    monkeypatch.setattr(bars, "_LABELLED_RANKS", 3)
    for rank in range(count):
        snapshot = Snapshot()
        snapshot.alloc((rank + 1) * GIB)
        snapshot.save(tmp_path, f"rank{rank}.pickle")
    tracekit.analyze(tmp_path, jobs=1).plot_ranks(ax).figure.draw_without_rendering()
    assert [bar.get_height() for bar in ax.patches] == list(range(1, count + 1))


def test_step_time_plots_add_up(ax):
    analysis = tracekit.analyze(FIXTURES / "mlp-plain/rank0.trace.json.gz")
    step = pytest.approx(first_device(analysis)["time"]["step_ms"], rel=0.005)
    assert sum(bar.get_width() for bar in analysis.plot_step_time(ax).patches) == step
    sides = tracekit.diff(analysis, analysis).plot_step_time(Figure().subplots()).patches
    assert [bar.get_width() for bar in sides] == [step, step]


@pytest.mark.parametrize("plot", ["plot_timeline", "plot_segments", "plot_step_time"])
def test_a_plot_without_evidence_says_what_to_record(tmp_path, ax, plot):
    with pytest.raises(tracekit.TracekitError, match=r"job\.log: .* Record a"):
        getattr(tracekit.analyze(oom_log(tmp_path)), plot)(ax)


@pytest.mark.slow
def test_plot_draws_what_each_input_has(tmp_path, cli):
    trace = Trace()
    trace.call("aten::mm")
    for arguments, expected in (
        (["demo"], ["Out of memory", "Memory by category", "Segments at the failure"]),
        (["analyze", oom_log(tmp_path)], ["at the failure, of 80.00 GiB", "wanted"]),
        (["analyze", trace.save(tmp_path)], ["Step time on"]),
        (["diff", FAILED, FIXED], ["Peak memory from A to B: -1.10 GiB"]),
    ):
        assert cli(*arguments, "--plot", tmp_path / "p.svg").exit_code == 0
        assert [text for text in expected if text not in words(tmp_path / "p.svg")] == []


def test_plot_writes_a_png_and_leaves_the_output_as_it_was(tmp_path, cli):
    log = oom_log(tmp_path)
    assert cli("analyze", log, "--json", "--plot", tmp_path / "p.PNG").stdout == cli("analyze", log, "--json").stdout
    assert (tmp_path / "p.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("command", ["analyze", "diff"])
@pytest.mark.parametrize(
    ("flag", "name", "cause"),
    [
        ("--plot", "p.pdf", ".png or .svg"),
        ("--html", "r.json", ".html or .htm"),
        ("--html", "no/r.html", "does not exist"),
        ("--html", "in.html", "is not replaced"),
    ],
)
def test_a_bad_destination_is_refused(tmp_path, cli, command, flag, name, cause):
    snapshot = Snapshot()
    snapshot.alloc(512)
    before = snapshot.save(tmp_path, "in.html").read_bytes()
    result = cli(command, *[tmp_path] * (1 + (command == "diff")), flag, tmp_path / name)
    assert (result.exit_code, cause in result.stderr) == (2, True)
    assert (tmp_path / "in.html").read_bytes() == before


@pytest.mark.slow
def test_a_plain_analyze_imports_no_drawing_code():
    code = (
        "import sys; from tracekit.cli import main; main(['demo'], standalone_mode=False);"
        "print({'matplotlib', 'tracekit.report.page', 'tracekit.report.html'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("\nset()\n")


def test_evaluation_is_shaded_and_is_no_step(ax, tmp_path):
    failing_evaluation().analyze(tmp_path).plot_timeline(ax)
    assert "evaluation" in legend(ax)
    assert [text.get_text() for text in ax.texts if "step" in text.get_text()] == [" step 1", " step 2", " step 3"]


def test_a_graph_profile_is_drawn_node_by_node(cli, tmp_path):
    cli("analyze", FIXTURES / "released/graph-profile-1.json", "--plot", tmp_path / "graph.svg")
    drawn = words(tmp_path / "graph.svg")
    assert all(text in drawn for text in ("Memory by node: 193 KiB at _1", "parameter tensors", "activations"))


@pytest.mark.parametrize("name", ["oom-fragmentation", "oom-neighbour", "oom-buckets"])
def test_the_failed_request_crosses_the_limit(ax, name):
    tracekit.analyze(FIXTURES / name).plot_timeline(ax)
    foot, head = max(ax.lines, key=lambda line: line.get_linewidth()).get_ydata()
    (limit,) = (line.get_ydata()[0] for line in ax.lines if line.get_linestyle() == "--")
    assert foot < limit < head


@pytest.mark.parametrize("plot", ["plot_timeline", "plot_segments", "plot_ranks"])
def test_only_the_plot_of_a_plan_is_stamped_as_simulated(failed, plot):
    for analysis, is_plan in ((tracekit.analyze(FIXTURES / "plan-1"), True), (failed, False)):
        texts = getattr(analysis, plot)(Figure().subplots()).texts
        assert any("simulated" in text.get_text() for text in texts) == is_plan
