import json
from functools import cache
from statistics import mean

import pytest

import tracekit
from benchmarks import accuracy
from tests.builders import FIXTURES, findings, first_device
from tracekit.rules import streams

pytestmark = pytest.mark.slow

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
SNAPSHOT = "rank0.snapshot.pickle.gz"

# The project aims for these shares of bytes with the right category, in each capture, at the peak and over time.
SNAPSHOT_AIM, TRACE_AIM = 0.99, 0.97
# The aim also holds each category with 2% of the bytes or more to within ten points of that.
MAX_LAG_OF_A_CATEGORY = 0.1
AIMS = {
    "snapshot": SNAPSHOT_AIM,
    "snapshot, DeepSpeed's functions renamed": SNAPSHOT_AIM,
    "trace": TRACE_AIM,
    "trace, no stacks": TRACE_AIM,
}

# Snapshots without stacks have no aim of their own, so they are held to that of all snapshots.
NO_STACKS = "snapshot, no stacks"
SNAPSHOT_CASES = [case.name for case in accuracy.cases(FIXTURES, NO_STACKS)]
# Each of these misses it, and has its largest mistake beside it.
MISSED_WITHOUT_STACKS = {
    "ddp-gpt2": "DDP's buckets are unknown, or taken for inputs",
    "fsdp2-llama": "gathered weights are taken for inputs",
    "lightning-zero2": "gradients are taken for scratch",
    "oom-buckets": "activations' gradients at the peak are taken for activations",
    "oom-logits": "weights are taken for master weights",
    "zero1-llama": "gradients are taken for scratch",
    "zero2-accumulate": "gradients are taken for activations",
    "zero2-checkpointing": "recomputed activations are taken for activations' gradients",
    "zero2-ds012": "gradients are taken for activations' gradients",
    "zero2-wrapped-history": "gradients are taken for scratch",
    "zero3-checkpointing": "recomputed activations are taken for activations' gradients",
    "zero3-lora": "master weights are taken for weights",
}


@pytest.mark.parametrize("case", EXPECTED)
def test_peaks_equal_the_allocators_counters_and_causes_those_that_the_fix_bore_out(case):
    paths = [FIXTURES / case / name for name in (SNAPSHOT, "rank0.log", "ds_config.json")]
    analysis, expected = tracekit.analyze(*(path for path in paths if path.exists())), EXPECTED[case]
    device = first_device(analysis)
    assert device["peak"]["bytes"] == expected["peak_requested"]
    if expected["peak_reserved"] is not None:
        assert device["peak"]["reserved_bytes"] == expected["peak_reserved"]
    assert (device["oom"] or {}).get("cause") == expected["cause"]
    assert set(findings(analysis)) - {"oversized-comm-buffers"} == {
        "out-of-memory" if expected["cause"] else "peak-memory"
    }


def assert_meets_the_aim(score, aim):
    assert min(score.at_peak, score.over_time) >= aim
    assert score.worst_category >= aim - MAX_LAG_OF_A_CATEGORY


@pytest.mark.parametrize(
    ("variant", "case"), [(variant, case.name) for variant in AIMS for case in accuracy.cases(FIXTURES, variant)]
)
def test_categories_agree_with_the_truth(variant, case):
    assert_meets_the_aim(accuracy.score(FIXTURES / case, variant), AIMS[variant])


@cache
def score_without_stacks(case):
    return accuracy.score(FIXTURES / case, NO_STACKS)


def expected_to_miss(case):
    reason = f"without stacks, {MISSED_WITHOUT_STACKS[case]}"
    return pytest.param(case, marks=pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason))


@pytest.mark.parametrize(
    "case", [expected_to_miss(case) if case in MISSED_WITHOUT_STACKS else case for case in SNAPSHOT_CASES]
)
def test_a_snapshot_stripped_of_stacks_meets_the_aim_for_snapshots(case):
    assert_meets_the_aim(score_without_stacks(case), SNAPSHOT_AIM)


def test_snapshots_stripped_of_stacks_meet_the_aim_at_the_peak_on_average():
    assert mean(score_without_stacks(case).at_peak for case in SNAPSHOT_CASES) >= SNAPSHOT_AIM


@pytest.mark.parametrize("case", [case for case in SNAPSHOT_CASES if case.startswith(("zero3", "fsdp"))])
def test_the_streams_rules_improve_every_job_that_gathers_its_weights(monkeypatch, case):
    with_rules = score_without_stacks(case)
    monkeypatch.setattr(streams, "RULES", ())
    without = accuracy.score(FIXTURES / case, NO_STACKS)
    assert with_rules.over_time > without.over_time
    assert with_rules.at_peak >= without.at_peak


@pytest.mark.parametrize(("name", "steps"), [(SNAPSHOT, (6, 3)), ("rank0.trace.json.gz", (2, 1))])
def test_micro_steps_and_optimizer_steps_under_accumulation(name, steps):
    device = first_device(tracekit.analyze(FIXTURES / "zero2-accumulate" / name))
    assert (device["micro_steps"], device["optimizer_steps"]) == steps


def test_a_folder_with_both_captures_is_one_device_that_has_the_traces_capacity():
    folder = FIXTURES / "oom-logits"
    (device,) = tracekit.analyze(folder / SNAPSHOT, folder / "rank0.trace.json.gz").to_dict()["devices"]
    account = device["oom"]["account"]
    assert (account["capacity_bytes"], account["largest_hole_bytes"]) == (150_109_880_320, 128 << 20)
