from contextlib import contextmanager, nullcontext

import polars as pl
import pytest

import tracekit
from tests.builders import FIXTURES, MIB, Trace


class Model(Trace):
    def op(self, name, number):
        return self.span(name, **{"Sequence number": number})

    def module(self, name):
        return self.span(f"nn.Module: {name}", "python_function")

    @contextmanager
    def undo(self, name, number):
        wrapper = self.span(f"autograd::engine::evaluate_function: {name}", thread=2, **{"Sequence number": number})
        with wrapper, self.op(name, number):
            yield

    def run(self, name, number, size):
        with self.op(name, number):
            return self.alloc(size)

    def kernel(self, microseconds):
        link = len(self.events)
        with self.span("cudaLaunchKernel", "cuda_runtime", correlation=link):
            event = {"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": self._tick()}
            self.events.append(event | {"dur": microseconds, "args": {"correlation": link}})


def column(table, name):
    return dict(table.select(table.columns[2], name).iter_rows())


def test_an_operator_is_charged_its_backward(tmp_path):
    trace = Model()
    with trace.module("Net_0"), trace.module("Linear_0"), trace.op("aten::mm", 5):
        scratch = trace.alloc(4096)
        trace.alloc(1024)
        trace.kernel(1000)
        trace.free(scratch)
    with trace.undo("MmBackward0", 5):
        trace.alloc(2048, "aten::mm")
        trace.kernel(3000)
    analysis = trace.analyze(tmp_path)
    figures = "calls", "device_ms", "backward_device_ms", "allocated_bytes", "kept_bytes", "peak_bytes", "output_bytes"
    expected = (1, 4.0, 3.0, 7168, 1024, 5120, 1024)
    assert analysis.operators.select("operator", *figures).rows() == [("aten::mm", *expected)]
    assert analysis.modules.select("module", *figures).rows() == [("Net_0", *expected), ("Net_0/Linear_0", *expected)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inside", "output"),
    [
        ([("aten::_to_copy", 8192), ("aten::addmm", 1024), ("aten::addmm", 32 * MIB)], 1024),
        ([("aten::native_layer_norm", 8192), ("aten::native_layer_norm", 512)], 8192),
        ([("aten::native_dropout", 512), ("aten::native_dropout", 2048)], 2048),
        ([("aten::_to_copy", 8192)], 8192),
        ([("aten::_log_softmax", 8192), ("aten::nll_loss", 512)], None),
    ],
)
def test_the_output_is_the_result_or_unknown(tmp_path, inside, output):
    trace = Model()
    with trace.module("Net_0"):
        trace.run("aten::relu", 1, 65536)
        with trace.op("aten::last", 2):
            for operator, size in inside:
                trace.alloc(size, operator)
    analysis = trace.analyze(tmp_path)
    assert column(analysis.operators, "output_bytes")["aten::last"] == output
    assert column(analysis.modules, "output_bytes") == {"Net_0": output}


def test_a_custom_function_is_one_operator(tmp_path):
    trace = Model()
    with trace.op("LinearFunctionForZeroStage3", 3):
        trace.alloc(1024, "aten::matmul")
    with trace.undo("LinearFunctionForZeroStage3Backward", 3):
        trace.alloc(2048, "aten::matmul")
    assert column(trace.analyze(tmp_path).operators, "allocated_bytes") == {"LinearFunctionForZeroStage3": 3072}


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_backward_work_of_the_operator_that_is_run_again(tmp_path, reentrant):
    trace = Model()

    def block(first):
        with trace.module("Block_0"):
            with trace.module("Tanh_0"):
                trace.run("aten::tanh", first, 1)
            trace.run("aten::mul", first + 1, 10)

    def backward(first, again=lambda: None):
        with trace.undo("MulBackward0", first + 1):
            again()
            trace.alloc(100)
        with trace.undo("TanhBackward0", first):
            trace.alloc(1000)

    with trace.module("Net_0"):
        trace.run("aten::embedding", 0, 10_000)
        with trace.op("CheckpointFunction", 1) if reentrant else nullcontext():
            block(2)
    # Autograd's thread counts from 0 by itself, and so repeats the embedding's number.
    if reentrant:
        with trace.undo("CheckpointFunctionBackward", 1):
            block(0)
            backward(0)
    else:
        backward(2, lambda: block(0))
    with trace.undo("EmbeddingBackward0", 0):
        trace.alloc(100_000)
    analysis = trace.analyze(tmp_path)
    operators, modules = analysis.operators, analysis.modules
    assert column(operators, "allocated_bytes") == {"aten::embedding": 110_000, "aten::tanh": 1002, "aten::mul": 120}
    assert column(modules, "allocated_bytes") == {"Net_0": 111_122, "Net_0/Block_0": 1122, "Net_0/Block_0/Tanh_0": 1002}
    assert {*operators["calls"], *modules["calls"]} == {1}


def test_real_outputs_under_autocast():
    modules = tracekit.analyze(FIXTURES / "plain-gpt2").modules
    outputs = {path.rpartition("/")[2]: size for path, size in column(modules, "output_bytes").items()}
    tokens = 8 * 512
    assert outputs["LayerNorm_6"] == outputs["GPT2Model_0"] == tokens * 768 * 4
    assert outputs["Linear_0"] == tokens * 50257 * 2
    assert outputs["GPT2LMHeadModel_0"] is None


@pytest.mark.slow
@pytest.mark.parametrize("files", ["rank0.trace.json.gz", ""])
def test_layers_stand_in_for_modules_and_the_last_stops_before_the_head(files):
    analysis = tracekit.analyze(FIXTURES / "zero3-nostack" / files)
    layers = analysis.modules
    assert layers["module"].to_list() == ["layer 1", "layer 2", "layer 3"]
    assert layers["kept_bytes"][2] == layers["kept_bytes"][0]
    assert layers["backward_device_ms"][2] == pytest.approx(layers["backward_device_ms"][0], rel=0.1)
    linear = analysis.operators.filter(operator="LinearFunctionForZeroStage3").row(0, named=True)
    assert linear["device_ms"] > linear["backward_device_ms"] > 0


def test_a_snapshot_has_layers_without_times():
    analysis = tracekit.analyze(FIXTURES / "zero1-llama")
    assert analysis.operators.is_empty()
    assert analysis.modules.height > 1
    assert analysis.modules.select((pl.col("kept_bytes") > 0).all(), pl.col("wall_ms").is_null().all()).row(0) == (1, 1)
