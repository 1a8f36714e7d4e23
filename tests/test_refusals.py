import gzip
import json
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from tests.builders import FORWARD, Snapshot, Trace, first_device, notes


def good_snapshot():
    snapshot = Snapshot()
    snapshot.train_step()
    snapshot.alloc(4096, FORWARD)
    snapshot.oom(8192)
    return snapshot


def good_trace():
    trace = Trace(100, deviceProperties=[{"id": 0, "totalGlobalMem": 9000}], distributedInfo={"rank": 1})
    saved = trace.alloc(512, "aten::linear", tracked=True)
    with trace.span("train.py(3): main", "python_function"), trace.node("MmBackward0"):
        trace.free(saved)
        trace.memory(8192, "[OutOfMemory]")
    return trace


PICKLE = pickle.dumps(good_snapshot().document())
PACKED = gzip.compress(PICKLE, mtime=0)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b'{"name": "x"}', "neither trace events nor DeepSpeed settings"),
        (b'{"traceEvents": []}', "holds no events"),
        (b'{"traceEvents": ' + b"[" * 200_000, "nests deeper"),
        (b'{"zero_optimization": {"stage": 2}}', "by itself"),
        (b'{"zero_optimization": {"stage": 2, "stage": 3}}', "not valid JSON"),
        (b"epoch 1 done\n", "nor a log with an out-of-memory message"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not a format"),
        (b"PK\x03\x04" + bytes(99), "model checkpoint"),
        (pickle.dumps({"a": 1}), "not a memory snapshot"),
        (pickle.dumps({"segments": [{"address": 1}]}), "malformed"),
        (pickle.dumps({"device_traces": [[{"action": "alloc", "addr": 1, "size": -5}]]}), "malformed"),
        (PICKLE[:200], "truncated"),
        (PACKED[:100], "truncated"),
        (PACKED[:30] + bytes(40) + PACKED[70:], "corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_input_gets_status_2_and_one_message(tmp_path, cli, data, cause):
    (tmp_path / "input.bin").write_bytes(data)
    result = cli("analyze", tmp_path / "input.bin", "--json")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "input.bin" in result.stderr
    assert cause in result.stderr


def test_missing_path_and_empty_folder(tmp_path):
    with pytest.raises(tracekit.TracekitError, match="absent: no such file"):
        tracekit.analyze(tmp_path / "absent")
    with pytest.raises(tracekit.TracekitError, match="holds no files"):
        tracekit.analyze(tmp_path)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_never_runs_code(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "s.pickle").write_bytes(pickle.dumps({"segments": [MakesFolder()]}, protocol))
    with pytest.raises(tracekit.TracekitError, match="mkdir"):
        tracekit.analyze(tmp_path / "s.pickle")
    assert not (tmp_path / "ran").exists()


def test_in_a_folder_other_files_cost_only_a_note(tmp_path):
    good_snapshot().save(tmp_path, "rank0.pickle")
    (tmp_path / "rank1.pickle").write_bytes(PICKLE[:200])
    (tmp_path / "results.json").write_text('{"job": {"zero_optimization": {"stage": 3}}}')
    analysis = tracekit.analyze(tmp_path)
    assert first_device(analysis)["oom"]["request_bytes"] == 8192
    assert "rank1.pickle: the pickle is truncated" in notes(analysis)
    assert "of other kinds: results.json" in notes(analysis)


def places(value):
    """Every (container, key) in a document."""
    keys = value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@settings(max_examples=150)
@given(
    is_trace=st.booleans(),
    place=st.integers(0, 9999),
    value=st.sampled_from([None, -1, 0, 2**62, 2**64, 1.5, "x", "", [], {}, True, "\ud800"]),
)
def test_any_value_anywhere_gives_an_answer_that_adds_up_or_a_refusal(tmp_path_factory, is_trace, place, value):
    document = json.loads(good_trace().text()) if is_trace else pickle.loads(PICKLE)
    found = list(places(document))
    container, key = found[place % len(found)]
    container[key] = value
    path = tmp_path_factory.mktemp("mutated") / "capture"
    path.write_bytes(json.dumps(document).encode() if is_trace else pickle.dumps(document))
    try:
        analysis = tracekit.analyze(path)
    except tracekit.TracekitError as error:
        assert error.path == str(path)
        return
    assert str(analysis)
    for device in analysis.to_dict()["devices"]:
        assert device["peak"] is None or sum(device["peak"]["by_category"].values()) == device["peak"]["bytes"]
    assert (analysis.allocations["size"] >= 0).all()
