import gzip
import os
import pickle

import pytest

import tracekit
from tests.builders import FORWARD, Snapshot, first_device, notes


def good_snapshot():
    snapshot = Snapshot()
    snapshot.train_step()
    snapshot.alloc(4096, FORWARD)
    snapshot.oom(8192)
    return snapshot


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
        (b"Dear reader,\n", "nor a log with an out-of-memory message"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not a format"),
        (b"PK\x03\x04" + bytes(99), "archive is truncated or corrupt"),
        (b"PK\x03\x04" + bytes(26) + b"model/data.pkl", "from torch.save()"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "from torch.save()"),
        (b"\x10" + bytes(7) + b'{"weight": {}}', "model checkpoint"),
        (b"run/".ljust(257, b"\0") + b"ustar\x0000", "archive is truncated or corrupt"),
        (b"\x28\xb5\x2f\xfd" + b"\xff" * 99, "corrupt"),
        (gzip.compress(b"\x28\xb5\x2f\xfd" + bytes(9)), "compressed twice"),
        (gzip.compress(PACKED), "compressed twice"),
        (b"version https://git-lfs.example/spec/v1\n", "LFS pointer"),
        (bytes(5000), "not a format"),
        (b"A\0" + bytes(range(1, 256)) * 2, "not a format"),
        (b"\0\0\0\x18ftyp" + bytes(range(1, 256)), "not a format"),
        (b'[{"name": "x", "id": 1}]', "neither trace events"),
        (b'{"loss": 1}\n{"loss": 2}\n', "neither trace events"),
        (b'{"traceEvents": [{"ph": "M", "name": "process_name"}]}', "no operators"),
        (b'{"traceEvents": [{"ph": "X", "na', "truncated before its first event"),
        (b"[[1700000000000000, 1700000000000009], [[0, 512], [0, 0]]]", "export_memory_timeline"),
        (b"[[-1, 1, 512, 0], [1700000000000000, 2, 512, 3]]", "export_memory_timeline"),
        (b'<html>\n<head><meta charset="utf-8" /><title>GPU Memory Timeline HTML</title>', "export_memory_timeline"),
        (b"BZh91AY&SY" + bytes(99), "corrupt"),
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


@pytest.mark.slow
def test_in_a_folder_other_files_cost_only_a_note(tmp_path):
    good_snapshot().save(tmp_path, "rank0.pickle")
    (tmp_path / "rank1.pickle").write_bytes(PICKLE[:200])
    (tmp_path / "results.json").write_text('{"job": {"zero_optimization": {"stage": 3}}}')
    analysis = tracekit.analyze(tmp_path)
    assert first_device(analysis)["oom"]["request_bytes"] == 8192
    assert "rank1.pickle: the pickle is truncated" in notes(analysis)
    assert "of other kinds: results.json" in notes(analysis)
