import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from tests.builders import FIXTURES, findings, first_device, notes
from tests.timed import Timed, timed


def time_of(trace, folder):
    return first_device(trace.analyze(folder))["time"]


def left_out(time):
    return [step["reason"].split(",")[0] for step in time["left_out"]]


def test_each_kind_of_work_goes_to_its_part(tmp_path):
    def work(trace):
        trace.load(7)
        trace.copy(3)
        trace.copy(4, "DtoH")
        trace.collective(5)
        trace.host("cudaMalloc", 6, "cuda_runtime")
        trace.idle(8)

    time = time_of(timed(work, cpu_adam=20), tmp_path)
    assert (time["steps"], time["step_ms"]) == (3, 153)
    assert time["by_part"] == {
        "compute": 100,
        "communication": 5,
        "host_to_device": 3,
        "device_to_host": 4,
        "cpu_optimizer": 20,
        "allocator": 6,
        "data_loading": 7,
        "other": 8,
    }


def test_what_overlaps_compute_is_told_from_what_the_gpu_waits_on(tmp_path):
    def work(trace):
        trace.copy(20, size=10**9, beside=True)
        trace.kernel(15)
        trace.idle(5)
        trace.collective(30, beside=True)
        trace.kernel(40)
        trace.copy(10, "DtoH", "Pageable", size=5 * 10**7)

    time = time_of(timed(work), tmp_path)
    assert time["collectives"] == {"exposed_ms": 0, "overlapped_ms": 30}
    assert [tuple(copy.values()) for copy in time["copies"]] == [
        ("host_to_device", True, 10**9, 50, 5, 15),
        ("device_to_host", False, 5 * 10**7, 5, 10, 0),
    ]


KINDS = {
    "compute": ("gemm", "kernel"),
    "communication": ("ncclDevKernel_AllReduce", "kernel"),
    "host_to_device": ("Memcpy HtoD (Pinned -> Device)", "gpu_memcpy"),
    "device_to_host": ("Memcpy DtoH (Device -> Pinned)", "gpu_memcpy"),
    "allocator": ("cudaFree", "cuda_runtime"),
    "data_loading": ("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "user_annotation"),
}


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(list(KINDS)), st.integers(0, 45), st.integers(1, 25)), max_size=12))
def test_every_millisecond_goes_to_the_first_part_with_a_claim_on_it(tmp_path_factory, spans):
    trace, spans = Timed(), [("compute", 10, 1), *spans]
    trace.at(10, 30, "ProfilerStep#5", "user_annotation")
    for thread, (part, start, length) in enumerate(spans):
        trace.at(start, length, *KINDS[part], thread=thread + 2, device=0)
    time = time_of(trace, tmp_path_factory.mktemp("run"))
    active = [{part for part, start, length in spans if start <= at < start + length} for at in range(10, 40)]
    owners = [next((part for part in KINDS if part in parts), "other") for parts in active]
    assert time["by_part"] == {part: owners.count(part) for part in time["by_part"]}
    assert sum(time["by_part"].values()) == time["step_ms"] == 30


def test_a_warm_up_step_is_left_out_and_said_to_be(tmp_path):
    analysis = Timed().step(lambda trace: trace.idle(300)).steps().analyze(tmp_path)
    time = first_device(analysis)["time"]
    assert (time["steps"], time["step_ms"], left_out(time)) == (3, 100, ["warm-up"])
    assert "warm-up" in str(analysis)


def test_a_slightly_slower_first_step_stays(tmp_path):
    assert time_of(Timed().step(compute=120).steps(), tmp_path)["steps"] == 4


@pytest.mark.parametrize("pattern", ["--+++", "+-+", "+-++-"])
def test_steps_skipped_on_overflow_are_left_out(tmp_path, pattern):
    trace = Timed()
    for mark in pattern:
        trace.step(update=mark == "+", cpu_adam=400, overflow_check=True)
    analysis = trace.analyze(tmp_path)
    time = first_device(analysis)["time"]
    assert (time["steps"], time["step_ms"]) == (pattern.count("+"), 501)
    assert left_out(time) == ["optimizer skipped"] * pattern.count("-")
    assert "skipped-steps" in findings(analysis)


def test_micro_batches_that_the_profiler_counts_as_steps_are_one_step(tmp_path):
    trace = Timed()
    for index in range(7):
        trace.step(update=index % 3 == 2, cpu_adam=50)
    analysis = trace.analyze(tmp_path)
    time = first_device(analysis)["time"]
    assert (time["steps"], time["step_ms"], left_out(time)) == (2, 350, ["only part of an accumulated step"])
    assert "skipped-steps" not in findings(analysis)


def test_a_trace_without_steps_counts_as_one(tmp_path):
    trace = Timed()
    trace.kernel(10)
    trace.idle(5)
    trace.kernel(10)
    analysis = trace.analyze(tmp_path)
    time = first_device(analysis)["time"]
    assert (time["steps"], time["step_ms"], time["by_part"]["compute"]) == (1, 25, 20)
    assert "marks no steps" in notes(analysis)


def test_a_real_loader_without_workers():
    analysis = tracekit.analyze(FIXTURES / "time-loader")
    time = first_device(analysis)["time"]
    assert sum(time["by_part"].values()) == pytest.approx(time["step_ms"])
    assert time["by_part"]["data_loading"] > 0.8 * time["step_ms"]
    assert "num_workers=" in findings(analysis)["data-loading"]["fix"]
