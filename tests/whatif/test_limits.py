"""A job that ran under a memory cap, or beside another process, does not have its whole GPU."""

import json
import shutil

import pytest
from matplotlib.figure import Figure

import tracekit
from tests.builders import FIXTURES, GIB, MIB, findings, notes
from tests.whatif.jobs import analysed

CAPPED, SHARED = FIXTURES / "limited-by-cap", FIXTURES / "limited-by-neighbour"
SIDECAR = "rank0.tracekit.json"
GPU = json.loads((CAPPED / SIDECAR).read_text())["gpu"]
CAPACITY, RESERVED, OUTSIDE = GPU["capacity_bytes"], GPU["reserved_bytes"], GPU["outside_torch_bytes"]
CAP = CAPACITY // 8
# Each job was recorded with a micro-batch of 8, and then really run with these under the same limit.
RAN = {CAPPED: (12, 14, 15, 16), SHARED: (14, 16)}
FAILED = {CAPPED: (17, 18, 20, 32), SHARED: (18, 20, 32)}


def recorded_with(folder, others=0, **gpu):
    """Analyses the same job as if the recorder had seen no cap, and `others` bytes in other processes."""
    shutil.copytree(CAPPED, folder, dirs_exist_ok=True)
    sidecar = json.loads((folder / SIDECAR).read_text())
    sidecar["gpu"] |= {"memory_fraction": 1.0, "free_bytes": CAPACITY - RESERVED - OUTSIDE - others, **gpu}
    (folder / SIDECAR).write_text(json.dumps(sidecar))
    return tracekit.analyze(folder)


def room(prediction):
    return prediction.to_dict()["available_range_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize(("job", "verdict_on_failed"), [(CAPPED, False), (SHARED, None)], ids=["cap", "neighbour"])
def test_only_the_batches_that_really_ran_are_said_to_fit(job, verdict_on_failed):
    analysis = analysed(job.name)
    assert {analysis.whatif(micro_batch=batch).fits for batch in RAN[job]} == {True}
    assert {analysis.whatif(micro_batch=batch).fits for batch in FAILED[job]} == {verdict_on_failed}


def test_a_cap_is_the_room_until_a_gpu_is_named():
    analysis = analysed(CAPPED.name)
    assert room(analysis.whatif()) == [CAP, CAP]
    assert "The room is the cap" in notes(analysis.tune())
    named = analysis.whatif(capacity=CAPACITY)
    assert room(named) == [CAPACITY - OUTSIDE] * 2
    assert "memory cap of 9.90 GiB" in notes(named)


@pytest.mark.slow
def test_other_processes_lower_only_the_least_room_until_a_gpu_is_named(tmp_path):
    analysis = recorded_with(tmp_path, others=60 * GIB)
    assert room(analysis.whatif()) == [CAPACITY - OUTSIDE - 60 * GIB, CAPACITY - OUTSIDE]
    assert "Other processes held 60.00 GiB" in notes(analysis.whatif())
    assert room(analysis.whatif(capacity=CAPACITY)) == [CAPACITY - OUTSIDE] * 2
    assert "Other processes" not in notes(analysis.whatif(capacity=CAPACITY))


def test_other_processes_count_without_nvml(tmp_path):
    least, _ = room(recorded_with(tmp_path, others=60 * GIB, outside_torch_bytes=None).whatif())
    assert least == CAPACITY - OUTSIDE - 60 * GIB


def test_the_drivers_own_few_bytes_are_no_other_process(tmp_path):
    assert room(recorded_with(tmp_path, others=30 * MIB).whatif()) == [CAPACITY - OUTSIDE] * 2


def test_the_tighter_of_a_cap_and_other_processes_gives_the_least_room(tmp_path):
    analysis = recorded_with(tmp_path, others=70 * GIB, memory_fraction=1 / 8)
    assert room(analysis.whatif()) == [CAPACITY - OUTSIDE - 70 * GIB, CAP]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "named"),
    [({"memory_fraction": 1 / 16}, "memory cap is 4.95 GiB"), ({"others": 73 * GIB}, "other processes hold 73.00 GiB")],
)
def test_a_job_near_its_limit_is_not_told_that_there_is_room(tmp_path, limit, named):
    alone = findings(recorded_with(tmp_path))["peak-memory"]
    assert ("there is room" in str(alone["evidence"]), alone["fix"]) == (True, "")
    limited = findings(recorded_with(tmp_path, **limit))["peak-memory"]
    assert named in str(limited["evidence"])
    assert "there is room" not in str(limited["evidence"])
    assert limited["fix"]


def test_the_timeline_shows_the_cap_of_a_job_that_ran():
    axes = analysed(CAPPED.name).plot_timeline(Figure().subplots())
    assert any(text.get_text().startswith("memory cap 9.90 GiB") for text in axes.get_legend().get_texts())
