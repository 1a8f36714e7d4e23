import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from tests.builders import BUILD, FIXTURES, FORWARD, MIB, Snapshot, Trace, first_device
from tracekit.memory.levels import thinned
from tracekit.memory.segments import segments_at
from tracekit.runs.run import main_timeline
from tracekit.vocabulary.categories import MEANINGS


def test_levels_follow_each_event(tmp_path):
    trace = Trace(older=512)
    first = trace.alloc(1024)
    trace.alloc(2048)
    trace.free(first)
    timeline = trace.analyze(tmp_path).timeline
    assert timeline.select("event", "allocated_bytes").rows() == [(-1, 512), (0, 1536), (1, 3584), (2, 2560)]
    assert timeline["before_capture"].to_list() == [512] * 4


@pytest.mark.parametrize("lost", [-1536, 4096])
def test_categories_add_up_where_events_were_lost(tmp_path, lost):
    trace = Trace(older=512)
    trace.alloc(2048, "aten::mm", tracked=True)
    trace.total += lost
    trace.alloc(8192, "aten::mm", tracked=True)
    analysis = trace.analyze(tmp_path)
    parts = analysis.timeline.select(*MEANINGS)
    assert parts.sum_horizontal().to_list() == [512, 2560, 10752 + lost]
    assert {k: v for k, v in parts.row(-1, named=True).items() if v} == first_device(analysis)["peak"]["by_category"]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=200), st.integers(1, 9))
def test_thinning_keeps_the_extremes_and_both_ends(rows, stretches):
    table = pl.DataFrame(rows, ["allocated_bytes", "reserved_bytes"], orient="row")
    table = table.with_columns(event=pl.int_range(pl.len()) - 1)
    kept = thinned(table, stretches)
    assert kept.height <= 3 * stretches + 2
    assert kept.max().equals(table.max())
    assert kept.drop("reserved_bytes").min().equals(table.drop("reserved_bytes").min())


@pytest.mark.slow
def test_live_at_agrees_with_the_timeline_and_the_verdict():
    analysis = tracekit.analyze(FIXTURES / "oom-fragmentation")
    device = first_device(analysis)
    for instant in ("peak", "oom"):
        alive = analysis.live_at(instant)
        assert dict(alive.group_by("category").agg(pl.sum("size")).iter_rows()) == device[instant]["by_category"]
        assert alive["size"].is_sorted(descending=True)
        assert alive.schema == analysis.allocations.schema
    for event, level in analysis.timeline.select("event", "allocated_bytes").gather_every(200).iter_rows():
        assert analysis.live_at(event)["size"].sum() == level


def test_live_at_chooses_a_rank_and_refuses_what_is_not_there(tmp_path):
    for rank, size in enumerate((512, 1024)):
        snapshot = Snapshot()
        snapshot.alloc(size)
        snapshot.save(tmp_path, f"rank{rank}.pickle")
    analysis = tracekit.analyze(tmp_path, jobs=1)
    assert [analysis.live_at("peak", rank=rank)["size"].sum() for rank in (None, 0, 1)] == [1024, 512, 1024]
    with pytest.raises(tracekit.TracekitError, match=r"no rank 2\. Choose from"):
        analysis.live_at("peak", rank=2)
    with pytest.raises(tracekit.TracekitError, match="holds no failure"):
        analysis.live_at("oom")
    for instant in (2, -2, 0.5, "top"):
        with pytest.raises(ValueError, match="an event from -1 to 1"):
            analysis.live_at(instant)


def test_segments_are_those_of_the_instant_and_not_of_the_dump(tmp_path):
    snapshot = Snapshot()
    start = snapshot.reserve(20 * MIB)
    snapshot.alloc(2 * MIB, BUILD, at=start + 4 * MIB)
    gone = snapshot.alloc(3 * MIB, FORWARD)
    instant = len(snapshot.entries) - 1
    snapshot.free(gone)
    snapshot.alloc(5 * MIB)
    segments = segments_at(main_timeline(snapshot.analyze(tmp_path)._run).memory, instant)
    found = [(segment.size, [block[:2] for block in segment.blocks]) for segment in segments]
    assert found == [(20 * MIB, [(4 * MIB, 2 * MIB)]), (3 * MIB, [(0, 3 * MIB)])]
