"""The host's memory: DeepSpeed's buffers, the process beside them, and the machine."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from benchmarks.whatif import FIXTURES
from tests.whatif.jobs import analysed
from tracekit.evidence.job import FactSource, JobFacts
from tracekit.frameworks import fsdp
from tracekit.frameworks.deepspeed.host_buffers import host_buffers, in_setup
from tracekit.parsers.snapshot.reader import pinned_peak
from tracekit.scenario import HostBuffer, Scenario, one_block
from tracekit.units import GIB
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.whatif.host import host_memory, ranks_on_a_machine

RECORDING = FIXTURES / "opt-offload"
# The masters of this many elements are 3 GiB, and 4 once they are pinned.
ELEMENTS = 3 * GIB // 4
STAGE_2 = Scenario(parameters=ELEMENTS, zero_stage=2, offload_optimizer=True)


def gib(job, **settings):
    sizes = Counter()
    for buffer in host_buffers(replace(job, **settings)):
        sizes[buffer.category] += buffer.resident / GIB
    return sizes


def facts(**values):
    return JobFacts().using(FactSource.CONFIG, DEEPSPEED).with_defaults(FactSource.RECORDER, **values)


@given(st.integers(1, 1 << 40))
def test_a_pinned_block_takes_the_next_power_of_two(size):
    block = one_block("gradient", size, pinned=True)
    taken = block.size + block.rounding
    assert taken.bit_count() == 1
    assert size <= taken < 2 * size


@pytest.mark.parametrize(
    ("settings", "master", "gradient", "staging"),
    [
        ({}, 4, 4, 2),
        ({"pin_memory": False}, 3, 3, 1.5),
        ({"gradient_accumulation_steps": 2}, 4, 6, 2),
        ({"pin_memory": False, "release": (0, 15, 4)}, 4, 3, 0),
        ({"pin_memory": False, "release": (0, 9, 2)}, 3, 4, 0),
    ],
)
def test_stage_2_pins_what_its_release_pins(settings, master, gradient, staging):
    wanted = Counter(master_weight=master, gradient=gradient, optimizer_state=6, comm_buffer=staging)
    assert gib(STAGE_2, **settings) == wanted


def test_stage_3_rounds_each_sub_group_by_itself():
    job = Scenario(parameters=3 * ELEMENTS, zero_stage=3, offload_optimizer=True)
    assert gib(job, sub_group_size=ELEMENTS)["master_weight"] == 3 * 4
    assert gib(job, sub_group_size=3 * ELEMENTS)["master_weight"] == 16


def test_nvme_keeps_only_buffers_of_a_sub_groups_size():
    job = Scenario(parameters=100 * GIB // 4, zero_stage=3, offload_optimizer=True)
    sizes = gib(job, pin_memory=False, optimizer_on_nvme=True, sub_group_size=GIB // 4)
    assert sizes.keys() == {"gradient", "comm_buffer"}
    assert 4 <= sizes["comm_buffer"] < 5


def test_set_up_passes_the_weights_through_the_host():
    job = Scenario(parameters=1000, world_size=4, zero_stage=2)
    assert in_setup(replace(job, zero_stage=3)) == 500
    assert in_setup(replace(job, release=(0, 15, 4))) == 4000
    assert in_setup(replace(job, release=(0, 20, 3))) == 0


def test_fsdp_offloads_its_shards_their_gradients_and_two_moments():
    job, buffers_of = Scenario(parameters=1000, world_size=2, weight_bytes=4), fsdp.FRAMEWORK.state_model.host_buffers
    buffers = buffers_of(replace(job, has_other_offload=True))
    assert {one.category: one.size for one in buffers} == {"parameter": 2000, "gradient": 2000, "optimizer_state": 4000}
    assert buffers_of(job) == []


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("moments", [0, 1, 2])
def test_the_offloaded_state_is_that_of_the_scenarios_optimizer(stage, moments):
    assert gib(STAGE_2, zero_stage=stage, optimizer_moments=moments)["optimizer_state"] == 3 * moments


def test_what_a_reading_shows_beside_the_buffers_stays_when_they_go():
    held = host_buffers(STAGE_2)
    assert host_memory(facts(host_resident=23 * GIB), held, [], 1, None).by_category == {"process": 7 * GIB}
    assert host_memory(facts(host_resident=7 * GIB), [], held, 1, None).peak == 23 * GIB


def test_a_peak_while_loading_is_not_added_to_offload():
    loaded, wanted = facts(host_resident=12 * GIB, host_settled=3 * GIB), host_buffers(STAGE_2)
    assert host_memory(loaded, [], [], 1, None).by_category == {"loading": 9 * GIB, "process": 3 * GIB}
    assert host_memory(loaded, [], wanted, 1, None).peak == (3 + 16) * GIB


def test_a_reading_below_the_buffers_is_believed():
    held = host_buffers(STAGE_2)
    assert host_memory(facts(host_resident=10 * GIB), held, held, 1, None).peak == pytest.approx(10 * GIB)


def test_a_snapshots_pinned_history_adds_what_offload_does_not_explain():
    history = [{"action": action, "size": 4 * GIB} for action in ("segment_alloc", "alloc", "free", "segment_free")]
    peak = pinned_peak({"host_segments": [{"total_size": GIB}], "host_traces": history})
    held = [HostBuffer("gradient", GIB, 0, pinned=True)]
    assert host_memory(facts(host_pinned=peak), held, held, 1, None).by_category["other_pinned"] == 4 * GIB
    assert pinned_peak({"host_segments": [], "host_traces": []}) is None


@pytest.mark.parametrize(("ram", "fits"), [(100, True), (76, None), (60, False), (None, None)])
def test_a_machine_fits_only_the_top_of_the_range_for_all_its_ranks(ram, fits):
    job = facts(host_resident=3 * GIB, world_size=4)
    found = host_memory(job, [], host_buffers(STAGE_2), 4, ram and ram * GIB)
    assert (found.machine_peak, found.fits) == (4 * 19 * GIB, fits)


@pytest.mark.parametrize(("world_size", "ram", "fits"), [(1, 30, True), (None, 30, None), (None, 60, True)])
def test_unknown_ranks_fit_only_with_room_for_a_machine_full_of_processes(world_size, ram, fits):
    buffers = host_buffers(STAGE_2)
    assert host_memory(facts(world_size=world_size), buffers, buffers, 1, ram * GIB).fits is fits


def test_the_range_does_not_start_below_a_reading():
    buffers = host_buffers(STAGE_2)
    assert host_memory(facts(host_resident=20 * GIB), buffers, buffers, 1, None).low == 20 * GIB


@pytest.mark.parametrize(("seen", "present", "world", "ranks"), [(None, 1, 64, 8), (4, 8, 64, 4), (2, 2, 4, 4)])
def test_ranks_fill_a_machine_as_they_were_seen_to(seen, present, world, ranks):
    assert ranks_on_a_machine(JobFacts(ranks_per_host=seen), present, world) == ranks


@pytest.fixture
def recording():
    return analysed(RECORDING.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "measured_gib"), [({"offload_optimizer": "none"}, 2.016), ({"pin_memory": False}, 12.41)]
)
def test_a_real_job_held_what_is_predicted(recording, settings, measured_gib):
    found = recording.whatif(**settings).to_dict()
    assert found["host_peak_bytes"] == pytest.approx(measured_gib * GIB, rel=0.1)
    assert found["host_range_bytes"][0] <= measured_gib * GIB <= found["host_range_bytes"][1]
    assert sum(found["host_by_category"].values()) == found["host_peak_bytes"]


def test_a_job_does_not_fit_a_host_that_is_too_small(recording):
    prediction = recording.whatif(host_ram="8GiB")
    assert prediction.fits is False
    assert "does not fit in the host's 8.00 GiB of RAM" in str(prediction)


@pytest.mark.slow
def test_a_killed_job_gets_the_fix_that_is_enough_first(tmp_path):
    shutil.copytree(RECORDING, tmp_path / "run")
    sidecar = tmp_path / "run" / "rank0.tracekit.json"
    document = json.loads(sidecar.read_text())
    document["host"] = {"total_bytes": 500 * GIB, "limit_bytes": 16 * GIB}
    sidecar.write_text(json.dumps(document))
    (tmp_path / "run" / "job.log").write_text("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=1.0\n")
    finding = tracekit.analyze(tmp_path / "run").to_dict()["findings"][0]
    assert finding["code"] == "host-oom-kill"
    assert "rounding by pinning" in finding["evidence"]
    assert finding["fixes"][0]["edits"][0]["code"] == '"pin_memory": false'
    assert "and fits" in finding["fix"].splitlines()[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"offload_optimizer": "nvme"}, "ZeRO-3's"),
        ({"offload_optimizer": "none", "pin_memory": True}, "offloads nothing"),
        ({"offload_optimizer": "tape"}, "cpu, nvme or none"),
        ({"host_ram": "120"}, "with its unit"),
    ],
)
def test_a_setting_that_means_nothing_is_refused(recording, settings, message):
    with pytest.raises(tracekit.TracekitError, match=message):
        recording.whatif(**settings)
