"""Operators and weights that are on the host, while the GPU waits for them."""

import pytest
from pytest import approx

import tracekit
from tests.builders import FIXTURES, findings, first_device
from tests.queued import inputs, queued
from tests.timed import codes, diffed

TOKENS, WEIGHT = [1, 128, 4096], [11008, 4096]


def move(trace, shape, length=10, way="HtoD", size=10**8, memory="Pageable"):
    """Copies a tensor as .to() does. Without a shape, the trace is one that recorded none."""
    with trace.inside("aten::to", **(inputs(shape, []) if shape else {})):
        trace.send(length, way, size, memory)
        trace.wait("cudaStreamSynchronize", stream=7)


def layer(trace, shapes=True):
    trace.run(1, "aten::linear", inputs=inputs(TOKENS, WEIGHT, []) if shapes else None)


def inference(offloaded=0, shapes=True, memory="Pageable"):
    """Thirty layers, of which the last few have their weights on the host."""

    def work(trace):
        for place in range(30):
            if place >= 30 - offloaded:
                move(trace, shapes and WEIGHT, memory=memory)
                trace.host("cudaFree", 3, "cuda_runtime")
            layer(trace, shapes)
        trace.wait()

    return queued(work)


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["Pageable", "Pinned"])
@pytest.mark.parametrize(("offloaded", "shapes"), [(30, True), (2, True), (30, False), (7, False)])
def test_weights_that_come_for_each_pass_are_named(tmp_path, offloaded, shapes, memory):
    slow = inference(offloaded, shapes, memory)
    for result in (slow.analyze(tmp_path), diffed(tmp_path, inference(0, shapes), slow)):
        assert codes(result) == ["weight-offload"]
        found = findings(result)["weight-offload"]
        assert f"{offloaded / 10:.2f} GB a step" in found["evidence"]
        assert "device_map" in found["fix"].splitlines()[0]
        assert "DataLoader" not in str(result)


def test_a_model_that_is_moved_whole_and_back(tmp_path):
    def work(trace):
        for way in ("HtoD", None, "DtoH"):
            for _ in range(5):
                move(trace, WEIGHT, way=way) if way else layer(trace)

    result = queued(work).analyze(tmp_path)
    assert codes(result) == ["weight-offload"]
    assert "0.50 GB go back" in findings(result)["weight-offload"]["evidence"]


def batches_of_a_deep_model(trace):
    for _ in range(8):
        move(trace, None)
        for _ in range(3):
            layer(trace, shapes=False)


def batches_of_one_layer(trace):
    for _ in range(8):
        move(trace, TOKENS)
        layer(trace)


def loaded_batches_of_one_layer(trace):
    for _ in range(8):
        trace.load(0.1)
        move(trace, None)
        layer(trace, shapes=False)


def a_scale_for_each_layer(trace):
    move(trace, None)
    for _ in range(8):
        move(trace, None, 0.002, size=4)
        layer(trace, shapes=False)


def a_batch_with_a_weights_shape(trace):
    move(trace, [4096, 4096])
    trace.run(1, "aten::linear", inputs=inputs([4096, 4096], [4096, 4096], []))


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        batches_of_a_deep_model,
        batches_of_one_layer,
        loaded_batches_of_one_layer,
        a_scale_for_each_layer,
        a_batch_with_a_weights_shape,
    ],
)
def test_batches_are_no_weights(tmp_path, work):
    assert codes(queued(work).analyze(tmp_path)) == ["pageable-copies"]


def test_a_model_that_is_loaded_once_is_not_offloaded(tmp_path):
    def work(trace):
        for _ in range(5):
            move(trace, WEIGHT)
        for _ in range(5):
            layer(trace)

    assert codes(queued(work, count=1).analyze(tmp_path)) == ["pageable-copies"]


def with_host_work(host_work):
    def work(trace):
        host_work(trace)
        trace.run(50)
        trace.wait()

    return queued(work)


def many_short_operators(trace):
    for _ in range(100):
        trace.host("aten::flip", 1)


def a_conversion_before_a_copy(trace):
    with trace.inside("aten::to"):
        trace.host("aten::copy_", 100)
        trace.send(1, "HtoD")


def beside_a_watchdog(trace):
    trace.at(trace.now + 50, 0.01, "cudaEventQuery", "cuda_runtime", thread=99)
    trace.host("aten::sort", 100)


def after_a_read(trace):
    trace.run(1)
    trace.read("aten::to")
    trace.host("aten::unique", 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host_work", "operator"),
    [
        (many_short_operators, "aten::flip"),
        (a_conversion_before_a_copy, "aten::to"),
        (beside_a_watchdog, "aten::sort"),
        (after_a_read, "aten::unique"),
    ],
)
def test_operators_on_the_cpu_are_named(tmp_path, host_work, operator):
    slow = with_host_work(host_work)
    assert first_device(slow.analyze(tmp_path))["time"]["other_by_cause"]["cpu_operator"] == approx(100, abs=0.1)
    for result in (slow.analyze(tmp_path), diffed(tmp_path, with_host_work(lambda _: None), slow)):
        assert codes(result) == ["cpu-operators"]
        assert f"run {operator} on the GPU" in findings(result)["cpu-operators"]["fix"]


def many_views(trace):
    with trace.inside("aten::unflatten_dense_tensors"):
        for _ in range(1000):
            trace.host("aten::view", 0.1)


def a_subclass_in_python(trace):
    with trace.inside("aten::add"):
        trace.idle(0.01)
        trace.host("PythonSubclass", 100)


@pytest.mark.parametrize(
    "host_work",
    [
        lambda trace: trace.run(1, "aten::convolution", host=100),
        lambda trace: (trace.run(100), trace.host("aten::sort", 100)),
        lambda trace: (trace.at(trace.now, 100, "aten::sort", thread=99), trace.idle(100)),
        many_views,
        a_subclass_in_python,
    ],
    ids=["it launches a kernel", "the GPU is busy", "it is on another thread", "views", "subclass"],
)
def test_a_long_operator_that_is_not_what_the_gpu_waits_for(tmp_path, host_work):
    assert first_device(with_host_work(host_work).analyze(tmp_path))["time"]["other_by_cause"]["cpu_operator"] == 0


def test_a_tensor_that_is_made_on_the_cpu_in_each_step():
    result = tracekit.analyze(FIXTURES / "field/trace-cpu-operator")
    assert findings(result)["cpu-operators"]["evidence"] == "aten::randn 612 ms"
