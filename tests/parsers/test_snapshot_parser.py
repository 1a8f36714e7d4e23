"""Snapshots from different releases, recorded in different ways."""

import gzip
import pickle

import pytest

from tests.builders import FIXTURES, FORWARD, GIB, MAIN, MIB, Snapshot, findings, first_device, notes, stack
from tests.files import analyze, parse
from tracekit.parsers.snapshot import safe_pickle


def trained(device=0):
    snapshot = Snapshot(device)
    snapshot.alloc(500)
    snapshot.train_step()
    return snapshot


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("case", ["oom-logits", "zero2-cpp-frames"])
def test_real_snapshots_take_the_fast_path_in_every_protocol(tmp_path, monkeypatch, case, protocol):
    original = gzip.decompress((FIXTURES / case / "rank0.snapshot.pickle.gz").read_bytes())
    monkeypatch.delattr(safe_pickle, "_CarefulUnpickler")
    again = pickle.dumps(pickle.loads(original), protocol)
    assert parse(tmp_path, again).events.equals(parse(tmp_path, original).events)


def test_unknown_keys_of_any_plain_type_are_passed_over(tmp_path):
    document = trained().document() | {"mine": [b"bytes", {1, 2}, (1, ("a", 2.0), None), 2**200]}
    document["device_traces"][0][1] |= {"compile_context": "N/A", "user_metadata": {"a": (1, 2, 3)}}
    document["external_annotations"] = [{"name": "no time", "stage": "START"}]
    assert first_device(analyze(tmp_path, pickle.dumps(document)))["peak"]["bytes"] == 4500


@pytest.mark.parametrize("missing", ["frames", "time_us", "stream", "segments"])
def test_optional_parts_may_be_missing(tmp_path, missing):
    document = trained().document()
    for record in (document, *document["device_traces"][0]):
        record.pop(missing, None)
    assert first_device(analyze(tmp_path, pickle.dumps(document)))["peak"]["bytes"] == 4500


def test_unsigned_64_bit_addresses_and_streams(tmp_path):
    snapshot = Snapshot()
    snapshot.event("alloc", 2**64 - 1024, 512, MAIN, stream=2**63 + 1)
    assert snapshot.analyze(tmp_path).allocations["address"].to_list() == [2**64 - 1024]


def test_a_dump_without_recording_shows_its_blocks_and_how_to_record(tmp_path):
    analysis = analyze(tmp_path, pickle.dumps(trained().document() | {"device_traces": [[], []]}))
    assert first_device(analysis)["peak"]["bytes"] == 500
    assert "tracekit record" in findings(analysis)["no-memory-events"]["fix"]
    assert "wrapped" not in notes(analysis)


def test_annotations_filed_under_device_0_do_not_make_it_the_ranks(tmp_path):
    document = trained(device=5).document()
    document["device_traces"][0] = [{"action": "user_defined", "addr": -1, "size": "step", "frames": "text"}]
    (device,) = analyze(tmp_path, pickle.dumps(document)).to_dict()["devices"]
    assert (device["rank"], device["device"], device["peak"]["bytes"]) == (5, "cuda:5", 4500)


@pytest.mark.parametrize(("frames", "wrapped"), [(MAIN, True), ([], False)])
def test_older_blocks_with_stacks_mean_that_the_history_probably_wrapped(tmp_path, frames, wrapped):
    snapshot = Snapshot()
    snapshot.alloc(20 * MIB, frames)
    snapshot.entries.clear()
    snapshot.train_step()
    assert ("probably wrapped: 20 MiB is older" in notes(snapshot.analyze(tmp_path))) == wrapped


def test_compiled_code_is_placed_at_the_users_line(tmp_path):
    snapshot = Snapshot()
    compiled = stack("/tmp/torchinductor_me/ab/cab12.py:call:88", "~/torch/_inductor/output_code.py:__call__")
    snapshot.alloc(512, [compiled[0] | {"fx_node_op": "call_function"}, compiled[1], *FORWARD])
    assert snapshot.analyze(tmp_path).allocations.select("category", "site").rows() == [
        ("activation", "cab12.py:88 <- model.py:7")
    ]


def test_an_error_that_the_program_caught_is_no_failure(tmp_path):
    snapshot = trained()
    snapshot.oom(GIB)
    snapshot.train_step()
    snapshot.train_step()
    assert "error" not in {finding["severity"] for finding in findings(snapshot.analyze(tmp_path)).values()}


@pytest.mark.parametrize(("pool", "fragmented"), [((0, 0), True), ((1, 0), False), ((0, 2), False)])
def test_idle_blocks_of_a_private_pool_are_not_fragmentation(tmp_path, pool, fragmented):
    snapshot = Snapshot()
    for _ in range(8):
        snapshot.alloc(100 * MIB, FORWARD, at=snapshot.reserve(400 * MIB, pool))
    snapshot.oom(500 * MIB)
    assert (first_device(snapshot.analyze(tmp_path))["oom"]["cause"] == "fragmentation") == fragmented
