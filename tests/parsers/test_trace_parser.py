import gzip
import json

import msgspec
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import Trace, by_size, findings, first_device, notes
from tests.files import analyze
from tracekit.parsers.trace import stream, tables
from tracekit.parsers.trace.columns import ns_from_floats


def simple():
    trace = Trace(older=100, distributedInfo={"rank": 3})
    first = trace.alloc(1024, "aten::linear")
    trace.alloc(2048, "aten::relu")
    trace.free(first)
    return trace


@pytest.mark.slow
@pytest.mark.parametrize(
    "encode",
    [
        lambda trace: trace.text().encode(),
        lambda trace: gzip.compress(trace.text().encode()),
        lambda trace: trace.text(indent=2, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda trace: json.dumps({"traceEvents": trace.events[::-1], **trace.header}).encode(),
    ],
    ids=["plain", "gzip", "bom-crlf-sorted", "reversed-with-header-last"],
)
def test_layout_does_not_matter(tmp_path, encode):
    device = first_device(analyze(tmp_path, encode(simple())))
    assert (device["rank"], device["peak"]["bytes"], device["peak"]["reserved_bytes"]) == (3, 3172, 3684)


def test_bare_array_has_no_rank(tmp_path):
    device = first_device(analyze(tmp_path, json.dumps(simple().events).encode()))
    assert (device["rank"], device["peak"]["bytes"]) == (None, 3172)


def test_times_keep_their_nanoseconds_at_epoch_scale(tmp_path):
    trace = Trace(baseTimeNanoseconds=1_000_000_000)
    trace.alloc(512)
    text = trace.text().replace('"ts": 1,', '"ts": 1790857026123456.789,')
    assert by_size(analyze(tmp_path, text.encode()), "start_ns") == {512: 1790857027123456789}


@given(st.integers(0, 2**43 * 1000 - 1) | st.integers(0, 29 * 10**14).map(lambda whole: whole * 1000))
def test_times_decoded_as_floats_are_exact(nanoseconds):
    text = f"{nanoseconds // 1000}.{nanoseconds % 1000:03}".removesuffix(".000")
    call = f'[{{"ph": "X", "cat": "python_function", "name": "f", "tid": 1, "ts": {text}, "dur": 0.001}}]'
    (decoded,) = msgspec.json.decode(call, type=list[stream.PythonCall])
    times = pl.DataFrame({"ts": [decoded.ts], "dur": [decoded.dur]}, dict.fromkeys(("ts", "dur"), pl.Float64))
    assert times.select(ns_from_floats(pl.all())).row(0) == (nanoseconds, 1)


@pytest.mark.slow
@given(chunk=st.integers(1, 400), name=st.text('}{],["\\ phé', max_size=12))
def test_chunks_may_be_cut_anywhere(tmp_path_factory, chunk, name):
    trace = Trace(padding="x" * 65_400)  # so that the events begin near the end of the first read
    for size in range(1, 9):
        with trace.span(name + '}, {"ph"', nested=[{"name": 1}, {"name": 2}]):
            trace.alloc(size * 512)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "CHUNK_BYTES", chunk)
        analysis = trace.analyze(tmp_path_factory.mktemp("chunks"))
    assert analysis.allocations["size"].to_list() == [size * 512 for size in range(1, 9)]
    assert "Left out" not in notes(analysis)


def test_truncated_trace_is_analysed_and_says_so(tmp_path):
    text = simple().text()
    analysis = analyze(tmp_path, text[: text.rindex('"Bytes"')].encode())
    assert first_device(analysis)["peak"]["bytes"] == 3172
    assert "truncated" in notes(analysis)


def test_without_profile_memory_the_line_to_add_is_shown(tmp_path):
    trace = Trace()
    trace.call("aten::mm")
    analysis = trace.analyze(tmp_path)
    assert first_device(analysis)["peak"] is None
    assert "profile_memory=True" in findings(analysis)["no-memory-events"]["fix"]
    assert "profile_memory=True" in notes(analysis)
    assert "profile_memory=True" in str(analysis)


def test_devices_are_kept_apart_with_the_host_last(tmp_path):
    trace = Trace()
    for kind, index, size in ((0, -1, 9000), (1, 0, 512), (6, 1, 1024)):
        trace.memory(size, Addr=8, **{"Device Type": kind, "Device Id": index, "Total Allocated": size})
    devices = trace.analyze(tmp_path).to_dict()["devices"]
    assert [(d["device"], d["peak"]["bytes"]) for d in devices] == [("cuda:1", 1024), ("cuda:0", 512), ("cpu", 9000)]


def test_backward_thread_borrows_the_python_stack_of_the_thread_that_waits(tmp_path):
    trace = Trace()
    with (
        trace.span("train.py(9): main", "python_function"),
        trace.span("<built-in method wait>", "python_function"),
        trace.node("MmBackward0"),
    ):
        trace.alloc(512, "aten::mm")
    assert by_size(trace.analyze(tmp_path), "site") == {512: "train.py:9"}


def test_lost_events_leave_the_allocators_total_standing(tmp_path):
    trace = Trace()
    trace.alloc(512, "aten::linear")
    trace.total += 4096
    trace.alloc(1024, "aten::linear")
    analysis = trace.analyze(tmp_path)
    assert first_device(analysis)["peak"]["by_category"] == {"unknown": 4096, "activation": 1536}
    assert "events are missing" in notes(analysis)


def test_events_without_addresses_pair_by_size(tmp_path):
    trace = Trace()
    for size in (100, 200, -100, 300, -200):
        trace.memory(size, **{"Total Allocated": None, "Total Reserved": None})
    analysis = trace.analyze(tmp_path)
    assert by_size(analysis, "end_event") == {100: 2, 200: 4, 300: None}
    assert first_device(analysis)["peak"]["bytes"] == 500


@pytest.mark.parametrize("rows_at_once", [1, 3])
def test_rows_that_are_finished_apart_come_out_in_order(tmp_path, monkeypatch, rows_at_once):
    trace = Trace(padding="x" * 65_400)
    for size in range(1, 9):
        trace.free(trace.alloc(size * 512, f"aten::operator_{size}"))
    monkeypatch.setattr(stream, "CHUNK_BYTES", 200)
    monkeypatch.setattr(tables, "_ROWS_AT_ONCE", rows_at_once)
    found = trace.analyze(tmp_path).allocations.select("size", "operator").rows()
    assert found == [(size * 512, f"aten::operator_{size}") for size in range(1, 9)]
