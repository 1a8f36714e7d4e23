"""The predicted step: exact on made-up traces, and beside real jobs that ran with the change."""

from dataclasses import replace

import pytest

from tests.timed import Timed
from tests.whatif.jobs import BILLION, JOB, analysed
from tracekit.settings import parse_changes
from tracekit.whatif.changed_job import changed_scenario
from tracekit.whatif.step_time import volumes
from tracekit.whatif.step_time.predictor import HOST_DECIDES, NO_TRACED_STEP, RATES_ASSUMED, step_time_predictor


def predictor_of(folder, trace, now=JOB):
    run = trace.analyze(folder)._run
    return step_time_predictor(run.devices[0], run.tables_of(run.devices[0]).trace, now)


def step(step_time, **settings):
    return step_time.predict(changed_scenario(step_time.now, parse_changes(settings)))


def training(before=None, forward="aten::linear", after=None):
    """Steps of 30 ms forward and 60 backward, which the host issues at once and then waits for."""
    trace = Timed()
    for number in range(3, 6):
        start = trace.now
        if before:
            before(trace)
        begun = trace.now
        trace.at(begun + 0.01, 0.02, "aten::linear")
        trace.kernel(30, forward)
        trace.at(begun + 0.05, 29.9, "cudaStreamSynchronize", "cuda_runtime")
        trace.at(trace.now, 0.1, "autograd::engine::evaluate_function: MmBackward0")
        trace.at(trace.now + 0.2, 59.7, "cudaStreamSynchronize", "cuda_runtime")
        trace.kernel(60)
        if after:
            after(trace)
        else:
            trace.at(trace.now, 0.01, "Optimizer.step#FusedAdam.step", "user_annotation")
            trace.at(trace.now + 0.02, 9.9, "cudaStreamSynchronize", "cuda_runtime")
            trace.kernel(10, "aten::_fused_adam_")
        trace.at(start, trace.now - start, f"ProfilerStep#{number}", "user_annotation")
    return trace


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "ms"),
    [
        ({}, 30 + 60 + 10),
        ({"micro_batch": 16}, 60 + 120 + 10),
        ({"sequence_length": 512}, 15 + 30 + 10),
        ({"gradient_accumulation_steps": 3}, 3 * 90 + 10),
        ({"checkpointing": True}, 30 + 90 + 10),
        ({"expandable_segments": True}, 100),
    ],
)
def test_passes_follow_the_batch_and_the_update_does_not(tmp_path, settings, ms):
    found = step(predictor_of(tmp_path, training()), **settings)
    assert found.ms == pytest.approx(ms, rel=0.01)
    assert found.low < found.ms < found.high
    assert not found.notes


def test_attention_follows_the_square_of_the_length(tmp_path):
    step_time = predictor_of(tmp_path, training(forward="aten::scaled_dot_product_attention"))
    assert step(step_time, sequence_length=2048).ms == pytest.approx(4 * 30 + 2 * 60 + 10, rel=0.01)


def test_checkpointing_turned_off_saves_a_forward_pass(tmp_path):
    step_time = predictor_of(tmp_path, training(), replace(JOB, checkpointing=True))
    assert step(step_time, checkpointing=False).ms == pytest.approx(70, rel=0.01)


@pytest.mark.parametrize("wait", [lambda trace: trace.load(40), lambda trace: trace.idle(40)])
def test_a_wait_for_data_is_the_jobs_own_and_follows_the_samples(tmp_path, wait):
    step_time = predictor_of(tmp_path, training(before=wait))
    assert step(step_time).ms == pytest.approx(140, rel=0.01)
    assert step(step_time, micro_batch=4).ms == pytest.approx(20 + 45 + 10, rel=0.01)


def test_a_host_that_issues_slowly_limits_what_a_smaller_batch_wins(tmp_path):
    def many_operators(trace):
        for _ in range(40):
            trace.host("aten::view", 1)

    found = step(predictor_of(tmp_path, training(before=many_operators)), micro_batch=1)
    assert found.by_part["compute"] == pytest.approx(90 / 8 + 10, rel=0.01)
    assert 20 < found.by_part["other"] < 40
    assert [note.kind for note in found.notes] == [HOST_DECIDES]


def test_offload_is_scaled_from_what_the_trace_measured(tmp_path):
    def offloaded_update(trace):
        trace.at(trace.now + 0.01, 79.9, "cudaStreamSynchronize", "cuda_runtime")
        trace.copy(80, "DtoH", size=4 * BILLION)
        trace.host("Optimizer.step#DeepSpeedCPUAdam.step", 500, "user_annotation")
        trace.at(trace.now + 0.01, 49.9, "cudaStreamSynchronize", "cuda_runtime")
        trace.copy(50, size=2 * BILLION)

    step_time = predictor_of(tmp_path, training(after=offloaded_update), replace(JOB, offload_optimizer=True))
    parts = step(step_time, gradient_accumulation_steps=2).by_part
    # The 16-bit sum goes to the host twice beside the 32-bit gradients, and comes back once beside the weights.
    assert (parts["device_to_host"], parts["host_to_device"], parts["cpu_optimizer"]) == pytest.approx(
        (160, 100, 500), rel=0.01
    )
    parts = step(step_time, offload_optimizer="none").by_part
    assert parts["device_to_host"] == parts["host_to_device"] == parts["cpu_optimizer"] == 0


@pytest.mark.parametrize("settings", [{"offload_optimizer": "cpu"}, {"world_size": 16}])
def test_what_was_never_measured_widens_the_range_and_says_so(tmp_path, settings):
    found = step(predictor_of(tmp_path, training()), **settings)
    assert found.high > 2 * found.low
    assert RATES_ASSUMED in [note.kind for note in found.notes]


@pytest.mark.parametrize(("stage", "copies"), [(0, 2), (1, 2 + 1), (2, 4 * 2 + 1), (3, 4 * (1 + 1))])
def test_only_sharded_gradients_are_reduced_in_every_micro_step(stage, copies):
    job = replace(JOB, zero_stage=stage, world_size=2, gradient_accumulation_steps=4)
    assert volumes.bytes_on_the_bus(job) == copies * 2 * BILLION / 2


def test_a_trace_without_an_optimizer_step_gives_no_time(tmp_path):
    assert predictor_of(tmp_path, Timed().steps(update=False)).kind is NO_TRACED_STEP


def test_a_snapshot_gives_no_time():
    found = analysed("plain-gpt2/rank0.snapshot.pickle.gz").whatif().to_dict()
    assert found["step_ms"] is found["step_ms_range"] is None


# The times are the jobs' own, from steps that were not traced. Where a rate is assumed, only the range is promised.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "settings", "measured", "within"),
    [
        ("time-zero2", {}, 133, 0.1),
        ("time-zero2", {"offload_optimizer": "cpu"}, 769, None),
        ("time-zero2-offload", {"offload_optimizer": "none"}, 133, 0.15),
        ("opt-offload", {}, 508, 0.1),
        ("opt-offload", {"offload_optimizer": "none"}, 73.3, 0.15),
        ("opt-offload", {"pin_memory": False}, 719, None),
    ],
)
def test_a_real_job_took_what_is_predicted(case, settings, measured, within):
    found = analysed(case).whatif(**settings).to_dict()
    assert found["step_ms_range"][0] <= measured <= found["step_ms_range"][1]
    assert sum(found["step_by_part"].values()) == pytest.approx(found["step_ms"])
    assert within is None or found["step_ms"] == pytest.approx(measured, rel=within)
