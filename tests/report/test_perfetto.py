import gzip
import json

import pytest

import tracekit
from tests.builders import FIXTURES, Snapshot, Trace, first_device, oom_log


@pytest.fixture
def export(tmp_path, cli):
    def run(*arguments, name="out.json"):
        result = cli("export", *arguments, "--perfetto", "-o", tmp_path / name)
        assert result.exit_code == 0, result.stderr
        content = (tmp_path / name).read_bytes()
        return json.loads(gzip.decompress(content) if name.endswith(".gz") else content)

    return run


def track(events, name):
    return [(event["ts"], event["args"]["bytes"]) for event in events if event["ph"] == "C" and event["name"] == name]


def small_trace(**header):
    trace = Trace(**header)
    trace.free(trace.alloc(512, "aten::mm"))
    trace.call("aten::add")
    return trace


@pytest.mark.parametrize("base_first", [True, False])
def test_the_trace_is_kept_and_its_counters_share_its_clock(tmp_path, export, base_first):
    trace, base = small_trace(note="mine"), {"baseTimeNanoseconds": 1_700_000_000 * 10**9}
    document = json.loads(trace.text())
    (tmp_path / "t.json").write_text(json.dumps(base | document if base_first else document | base))
    written = export(tmp_path / "t.json", name="out.json.gz")
    events = written["traceEvents"]
    assert written | {"traceEvents": [event for event in events if event["ph"] not in "CM"]} == document | base
    assert track(events, "allocated") == [(2, 0), (2, 512), (4, 0)]


def test_a_truncated_trace_comes_out_whole(tmp_path, export):
    trace = small_trace()
    (tmp_path / "t.json").write_text(trace.text()[:-30])
    assert export(tmp_path / "t.json")["traceEvents"][-3:] == trace.events[:3]


def test_a_snapshot_gives_counters_alone_and_a_rank_can_be_chosen(tmp_path, export):
    (folder := tmp_path / "run").mkdir()
    for rank, size in enumerate((512, 1024)):
        snapshot = Snapshot()
        snapshot.alloc(size)
        snapshot.save(folder, f"rank{rank}.pickle")
    assert track(export(folder, "--jobs", 1)["traceEvents"], "allocated") == [(0, 0), (10, 1024)]
    assert track(export(folder, "--jobs", 1, "--rank", 0)["traceEvents"], "allocated") == [(0, 0), (10, 512)]


@pytest.mark.slow
def test_a_snapshots_categories_land_on_the_traces_allocations(export):
    folder = FIXTURES / "oom-logits"
    events = export(folder)["traceEvents"]
    highest = max(track(events, "allocated"), key=lambda point: point[1])
    memory = [event for event in events if event["name"] == "[memory]" and event["args"]["Device Type"] == 1]
    assert highest[0] == pytest.approx(max(memory, key=lambda event: event["args"]["Total Allocated"])["ts"], abs=0.01)
    for category, size in first_device(tracekit.analyze(folder))["peak"]["by_category"].items():
        assert [level for time, level in track(events, category) if time <= highest[0]][-1] == size


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--perfetto"], "nothing to count"),
        (["--perfetto", "--rank", 3], "no rank 3"),
        ([], "either --table NAME or --perfetto"),
        (["--perfetto", "--table", "steps"], "either --table NAME or --perfetto"),
        (["--table", "steps", "--rank", 0], "--rank goes with --perfetto"),
    ],
)
def test_refusals(tmp_path, cli, arguments, cause):
    result = cli("export", oom_log(tmp_path), *arguments, "-o", tmp_path / "out.json")
    assert (result.exit_code, cause in result.stderr, (tmp_path / "out.json").exists()) == (2, True, False)
