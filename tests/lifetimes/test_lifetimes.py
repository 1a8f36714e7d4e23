import pickle

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from tests.builders import BACKWARD, BUILD, FORWARD, MAIN, MIB, STEP, Snapshot, Trace, by_size, findings, first_device


def analyze_document(folder, document, name="capture"):
    (folder / name).write_bytes(pickle.dumps(document))
    return tracekit.analyze(folder / name)


def test_a_reused_address_is_two_lifetimes(tmp_path):
    snapshot = Snapshot()
    segment = snapshot.reserve(2 * MIB)
    snapshot.free(snapshot.alloc(100, at=segment))
    snapshot.alloc(200, at=segment)
    rows = snapshot.analyze(tmp_path).allocations.select("address", "size", "start_event", "end_event").rows()
    assert rows == [(segment, 100, 1, 3), (segment, 200, 4, None)]


def test_late_history_counts_older_blocks_whether_freed_or_not(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(1024, frames=[])
    passing = snapshot.alloc(2048, frames=[])
    snapshot.entries.clear()
    snapshot.alloc(512)
    snapshot.free(passing)
    analysis = snapshot.analyze(tmp_path)
    assert by_size(analysis, "recorded") == {1024: False, 2048: False, 512: True}
    assert first_device(analysis)["peak"]["bytes"] == first_device(analysis)["peak"]["reserved_bytes"] == 3584


def test_wrapped_history_names_survivors_by_their_own_stacks(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(1111, BUILD)
    snapshot.alloc(2222, STEP)
    snapshot.entries.clear()
    snapshot.train_step()
    labels = by_size(snapshot.analyze(tmp_path))
    assert (labels[1111], labels[2222]) == ("parameter", "optimizer_state")


@pytest.mark.parametrize("completes", [True, False])
def test_a_pending_free_holds_its_memory_as_the_allocators_counter_does(tmp_path, completes):
    snapshot = Snapshot()
    snapshot.free(snapshot.alloc(1))
    shared = snapshot.alloc(1000)
    snapshot.free(shared, pending=True)
    snapshot.alloc(500)
    if completes:
        snapshot.complete(shared)
    analysis = snapshot.analyze(tmp_path)
    assert first_device(analysis)["peak"]["bytes"] == 1500
    assert (by_size(analysis, "end_event")[1000] is not None) == completes


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_either_kind_of_free_is_enough(tmp_path, skipped):
    snapshot = Snapshot()
    snapshot.free(snapshot.alloc(1000))
    snapshot.alloc(600)
    snapshot.entries[:] = [entry for entry in snapshot.entries if entry["action"] != skipped]
    assert first_device(snapshot.analyze(tmp_path))["peak"]["bytes"] == 1000


def test_expandable_segments_reserve_what_is_mapped(tmp_path):
    snapshot = Snapshot()
    start = snapshot.reserve(20 * MIB, action="segment_map")
    snapshot.event("segment_map", start + 20 * MIB, 40 * MIB)
    snapshot.free(snapshot.alloc(50 * MIB, at=start))
    snapshot.event("segment_unmap", start + 20 * MIB, 40 * MIB)
    peak = first_device(snapshot.analyze(tmp_path))["peak"]
    assert (peak["bytes"], peak["reserved_bytes"]) == (50 * MIB, 60 * MIB)


@pytest.mark.parametrize(("name", "rank"), [("memory.pickle", 2), ("job_rank-7.pickle", 7)])
def test_several_devices_share_the_rank_of_the_name_or_the_busiest_device(tmp_path, name, rank):
    stray, own = Snapshot(0), Snapshot(2)
    stray.alloc(512)
    own.alloc(4096)
    document = own.document()
    document["device_traces"][0] = stray.entries
    document["segments"] += stray.document()["segments"]
    devices = analyze_document(tmp_path, document, name).to_dict()["devices"]
    assert [(d["rank"], d["device"], d["peak"]["bytes"]) for d in devices] == [
        (rank, "cuda:2", 4096),
        (rank, "cuda:0", 512),
    ]


def test_segments_alone_give_the_state_at_the_dump(tmp_path):
    history = [{"addr": 4096, "real_size": 1000, "frames": BUILD}]
    blocks = [{"size": 512, "state": "inactive"}, {"size": 1024, "state": "active_allocated", "history": history}]
    analysis = analyze_document(tmp_path, [{"device": 0, "address": 3584, "total_size": 1536, "blocks": blocks}])
    assert analysis.allocations.select("address", "size", "category").rows() == [(4096, 1000, "parameter")]
    assert "tracekit record" in findings(analysis)["no-memory-events"]["fix"]


def test_windows_paths_and_unknown_lines_and_actions(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(
        512, [{"filename": r"C:\env\torch\nn\modules\linear.py", "name": "__init__", "line": 2**64 - 1}, *MAIN]
    )
    snapshot.event("user_defined", 0, 0)
    assert snapshot.analyze(tmp_path).allocations.select("category", "site").rows() == [
        ("parameter", "linear.py <- train.py:50")
    ]


# A positive number allocates that many bytes; any other frees one of the live blocks.
PROGRAMS = st.lists(st.tuples(st.integers(-4, 8), st.sampled_from([MAIN, BUILD, FORWARD, BACKWARD, STEP])), max_size=40)


@pytest.mark.slow
@given(program=PROGRAMS, forgotten=st.integers(0, 30))
def test_snapshot_bytes_are_conserved_wherever_history_begins(tmp_path_factory, program, forgotten):
    snapshot, levels = Snapshot(), []
    snapshot.alloc(1)
    for number, frames in program:
        levels.append((len(snapshot.entries), sum(size for size, _ in snapshot.live.values())))
        if number > 0:
            snapshot.alloc(number * 700, frames)
        elif len(snapshot.live) > 1:
            snapshot.free(list(snapshot.live)[1 + number % (len(snapshot.live) - 1)], frames)
    final = sum(size for size, _ in snapshot.live.values())
    levels.append((len(snapshot.entries), final))
    start, _ = levels[min(forgotten, len(levels) - 1)]
    del snapshot.entries[:start]
    analysis = snapshot.analyze(tmp_path_factory.mktemp("conserved"))
    peak, table = first_device(analysis)["peak"], analysis.allocations
    assert peak["bytes"] == max(level for position, level in levels if position >= start)
    assert sum(peak["by_category"].values()) == table.filter("at_peak")["size"].sum() == peak["bytes"]
    assert table.filter(pl.col("end_event").is_null())["size"].sum() == final


@pytest.mark.slow
@given(program=PROGRAMS, older=st.integers(0, 5000), lost=st.sets(st.integers(0, 40), max_size=3))
def test_trace_categories_sum_to_the_total_even_with_events_lost(tmp_path_factory, program, older, lost):
    trace = Trace(older)
    live = [trace.alloc(512)]
    for number, _ in program:
        if number > 0:
            live.append(trace.alloc(number * 512))
        elif live:
            trace.free(live.pop(number % len(live)))
    trace.events[1:] = [event for index, event in enumerate(trace.events[1:]) if index not in lost]
    peak = first_device(trace.analyze(tmp_path_factory.mktemp("conserved")))["peak"]
    assert peak["bytes"] == max(event["args"]["Total Allocated"] for event in trace.events)
    assert sum(peak["by_category"].values()) == peak["bytes"]
