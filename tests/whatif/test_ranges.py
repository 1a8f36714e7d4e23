"""No range starts below what was measured."""

import pytest

import tracekit
from tests.builders import GIB, first_device
from tests.oom.jobs import Job
from tests.whatif.cut_short import sidecar
from tests.whatif.jobs import analysed

FAILED = ["oom-logits", "oom-buckets", "oom-gathered", "oom-logits-capped", "recorded-zero3-oom", "oom-fragmentation"]


@pytest.mark.slow
@pytest.mark.parametrize("case", FAILED)
def test_a_failed_step_needs_at_least_what_it_held_and_wanted(case):
    analysis = analysed(case)
    oom = first_device(analysis)["oom"]
    reached = oom["live_bytes"] + oom["request_bytes"]
    low, high = oom["need"]["range_bytes"]
    assert reached <= low <= oom["need"]["bytes"] <= high
    assert analysis.whatif(micro_batch="2x").to_dict()["range_bytes"][0] >= reached
    assert analysis.whatif().fits is False


@pytest.mark.parametrize("changes", [{}, {"expandable_segments": True}, {"world_size": 7}])
def test_a_change_that_saves_nothing_needs_at_least_the_measured_peak(changes):
    analysis = analysed("zero2-llama-530m")
    assert analysis.whatif(**changes).to_dict()["range_bytes"][0] == first_device(analysis)["peak"]["bytes"]


def test_a_change_that_saves_is_not_held_to_the_measured_peak():
    analysis = analysed("zero2-llama-530m")
    assert analysis.whatif(micro_batch="0.5x").to_dict()["range_bytes"][1] < first_device(analysis)["peak"]["bytes"]


@pytest.mark.slow
def test_a_step_takes_at_least_as_long_as_its_kernels_did():
    analysis = analysed("time-zero2")
    low, _ = analysis.whatif().to_dict()["step_ms_range"]
    assert round(low, 3) >= round(first_device(analysis)["time"]["by_part"]["compute"], 3)


def test_the_room_is_at_least_what_the_job_has_reserved(tmp_path):
    """It left half a GiB of its GPU, where other jobs hold more than that outside torch."""
    job = Job()
    job.build()
    job.reserve(8 * GIB)
    job.train()
    reserved = first_device(job.analyze(tmp_path))["peak"]["reserved_bytes"]
    stated = sidecar(tmp_path, gpu={"capacity_bytes": reserved + GIB // 2})
    analysis = tracekit.analyze(job.save(tmp_path, "rank0.snapshot.pickle"), stated)
    assert analysis.whatif().to_dict()["available_range_bytes"] == [reserved, reserved]
