import polars as pl
import pytest

from tests.builders import (
    BACKWARD,
    BUILD,
    FORWARD,
    MAIN,
    MIB,
    STEP,
    ZERO_GRAD,
    Snapshot,
    Trace,
    by_size,
    first_device,
    forward_at,
    stack,
)
from tools.write_docs import ROOT, categories_table
from tracekit.rules.labelling import built_in_rules
from tracekit.vocabulary.categories import MEANINGS

INITIALIZE = stack("~/deepspeed/__init__.py:initialize") + MAIN


def deepspeed(place):
    return stack("~/deepspeed/utils/nvtx.py:wrapped_fn", f"~/deepspeed/runtime/{place}")


def test_rule_names_are_unique_and_every_category_has_a_rule():
    assert len({rule.name for rule in built_in_rules()}) == len(built_in_rules())
    assert {rule.category for rule in built_in_rules()} == set(MEANINGS)


def test_the_manuals_table_of_categories_is_current():
    assert categories_table() in (ROOT / "docs/memory.md").read_text(encoding="utf-8"), "run `make docs`"


def test_one_plain_step(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(1001, BUILD)
    snapshot.alloc(1002, stack("/job/train.py:copy_weights") + MAIN)
    batch = snapshot.alloc(1003)
    saved = snapshot.alloc(1004, FORWARD)
    snapshot.free(snapshot.alloc(1005, FORWARD), FORWARD)
    snapshot.free(snapshot.alloc(1006, BACKWARD), BACKWARD)
    gradient = snapshot.alloc(1007, BACKWARD)
    snapshot.free(saved, BACKWARD)
    snapshot.alloc(1008, STEP)
    snapshot.free(snapshot.alloc(1009, STEP), STEP)
    snapshot.free(gradient, ZERO_GRAD)
    snapshot.free(batch)
    snapshot.train_step()
    assert snapshot.analyze(tmp_path).allocations["category"].head(9).to_list() == [
        "parameter",
        "user",
        "input",
        "activation",
        "temporary",
        "activation_gradient",
        "gradient",
        "optimizer_state",
        "temporary",
    ]


def test_memory_with_no_model_in_sight_is_unknown(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(512, stack("~/somelib/core.py:run") + MAIN)
    assert by_size(snapshot.analyze(tmp_path), "rule") == {512: "unexplained"}


def test_only_the_block_after_the_first_product_is_the_workspace(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(32 * MIB, forward_at(1))
    for _ in range(3):
        snapshot.alloc(32 * MIB, forward_at(2))
    snapshot.oom(MIB)
    assert snapshot.analyze(tmp_path).allocations["category"].to_list() == [
        "activation",
        "activation",
        "workspace",
        "activation",
    ]


@pytest.mark.parametrize(("activation", "category"), [(3000, "gradient"), (1000, "activation_gradient")])
def test_a_weights_size_marks_a_gradient_unless_an_activation_has_it_too(tmp_path, activation, category):
    snapshot = Snapshot()
    snapshot.alloc(1000, BUILD)
    snapshot.alloc(activation, FORWARD)
    snapshot.free(snapshot.alloc(1000, BACKWARD), BACKWARD)
    assert snapshot.analyze(tmp_path).allocations["category"][-1] == category


def test_autocast_copies_are_activations_with_a_rule_of_their_own(tmp_path):
    snapshot = Snapshot()
    linear = stack("~/torch/nn/modules/linear.py:forward") + FORWARD
    snapshot.alloc(4000, BUILD)
    snapshot.alloc(2000, linear)
    snapshot.alloc(900, linear)
    rules = by_size(snapshot.analyze(tmp_path), "rule")
    assert (rules[2000], rules[900]) == ("autograd.autocast-weight", "autograd.saved")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "sizes", "categories"),
    [
        ("zero/stage_1_and_2.py:__init__", [80_016, 40_008], ["parameter", "master_weight"]),
        ("zero/stage_1_and_2.py:__init__", [80_016, 80_016], ["parameter", "master_weight"]),
        ("zero/stage_1_and_2.py:__init__", [80_016, 12_346], ["parameter", "comm_buffer"]),
        ("fp16/fused_optimizer.py:__init__", [80_016, 160_032], ["parameter", "master_weight"]),
        (
            "bf16_optimizer.py:_setup_for_real_optimizer",
            [80_016, 20_004, 160_032],
            ["parameter", "master_weight", "gradient"],
        ),
        ("zero/stage3.py:_setup_for_real_optimizer", [77_000, 5_000], ["comm_buffer", "gradient"]),
        ("zero/stage3.py:_setup_for_real_optimizer", [77_000], ["comm_buffer"]),
        (
            "zero/stage3.py:renamed",
            [5_000, 10_000, 4_000_000, 5_000],
            ["parameter", "master_weight", "comm_buffer", "gradient"],
        ),
    ],
    ids=["zero2", "two-ranks", "offload", "fp16", "bf16", "zero3", "zero3-offload", "unknown-function"],
)
def test_what_deepspeed_keeps_from_set_up(tmp_path, place, sizes, categories):
    snapshot = Snapshot()
    for line, size in enumerate(sizes, 1):
        snapshot.alloc(size, deepspeed(f"{place}:{line}") + INITIALIZE)
    snapshot.train_step()
    assert snapshot.analyze(tmp_path).allocations["category"][: len(sizes)].to_list() == categories


def test_state_made_at_initialisation_by_old_deepspeed_is_optimizer_state(tmp_path):
    snapshot = Snapshot()
    outer = deepspeed("zero/stage_1_and_2.py:initialize_optimizer_states") + INITIALIZE
    gradient = snapshot.alloc(4001, outer)
    snapshot.alloc(4002, stack("~/deepspeed/ops/adam/fused_adam.py:step") + outer)
    snapshot.free(gradient, outer)
    snapshot.train_step()
    labels = by_size(snapshot.analyze(tmp_path))
    assert (labels[4001], labels[4002]) == ("temporary", "optimizer_state")


def test_cpp_frames_serve_as_operators(tmp_path):
    def native(*names):
        return [{"filename": "??", "name": name, "line": 0} for name in names]

    snapshot = Snapshot()
    node = native("torch::autograd::generated::MmBackward0::apply(x)", "torch::autograd::Engine::evaluate_function(x)")
    snapshot.alloc(1, native("at::_ops::linear::call(at::Tensor const&)"))
    snapshot.alloc(2, native("at::cuda::setWorkspaceForHandle(x)", "at::_ops::linear::call(x)"))
    gradient = snapshot.alloc(3, native("at::_ops::mm::call(x)") + node)
    snapshot.free(gradient, native("torch::autograd::AccumulateGrad::apply(x)"))
    analysis = snapshot.analyze(tmp_path)
    assert by_size(analysis) == {1: "activation", 2: "workspace", 3: "gradient"}
    assert by_size(analysis, "site")[3] == "aten::mm <- MmBackward0"


def test_zero2_bucket_and_partition_without_stacks(tmp_path):
    trace = Trace()
    trace.alloc(512, "aten::linear", tracked=True)
    buffers = []
    for size in (40 * MIB, 9 * MIB):
        with trace.node("torch::autograd::AccumulateGrad"):
            buffers.append(trace.alloc(size, "aten::empty"))
    for buffer in buffers:
        trace.free(buffer)
    labels = by_size(trace.analyze(tmp_path))
    assert (labels[40 * MIB], labels[9 * MIB]) == ("comm_buffer", "gradient")


def test_zero3_gathers_without_stacks(tmp_path):
    trace = Trace()
    with trace.span("LinearFunctionForZeroStage3"):
        trace.alloc(512, "aten::linear", tracked=True)
    trace.call("aten::narrow")
    trace.alloc(1024, "aten::cat")
    trace.call("aten::narrow")
    trace.alloc(1536, "aten::cat", tracked=True)
    trace.alloc(512, "aten::linear", tracked=True)
    labels = by_size(trace.analyze(tmp_path))
    assert (labels[1024], labels[1536]) == ("parameter_gathered", "activation")


def test_a_traces_opening_total_is_split_by_its_gradients_and_the_rest_stays_visible(tmp_path):
    trace = Trace(older=3 * 4096 + 700)
    trace.alloc(512, "aten::linear", tracked=True)
    with trace.node("MmBackward0"):
        trace.alloc(4096, "aten::mm")
    with trace.span("Optimizer.step#AdamW.step", "user_annotation"):
        trace.call("aten::add_")
    peak = first_device(trace.analyze(tmp_path))["peak"]
    assert peak["inferred_by_category"] == {"optimizer_state": 8192, "parameter": 4096}
    assert peak["by_category"]["before_capture"] == 700


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "frozen", "rest", "expected"),
    [
        ("AdamW", 2048, 200, {"parameter": 16 + 32, "optimizer_state": 32, "before_capture": 200 - 64}),
        ("AdamW", 2048, 44, {"parameter": 16 + 12, "optimizer_state": 32}),
        ("AdamW", 0, 200, {"parameter": 16, "optimizer_state": 32, "before_capture": 200 - 32}),
        ("SGD", 0, 16, {"parameter": 16, "optimizer_state": 16}),
        ("SGD", 0, 0, {"parameter": 16}),
    ],
    ids=["frozen", "quantised", "none-frozen", "momentum", "no-momentum"],
)
def test_what_the_trained_weights_leave_of_the_opening_total(tmp_path, optimizer, frozen, rest, expected):
    trace = Trace(older=(16 + rest + 64) * MIB, deviceProperties=[{"id": 0, "name": "NVIDIA H100"}])
    for rows in filter(None, (1024, frozen)):
        with trace.span("aten::linear", **{"Sequence number": 1, "Input Dims": [[1, 4096], [rows, 4096], []]}):
            trace.alloc(512)
    with trace.node("MmBackward0"):
        trace.alloc(16 * MIB, "aten::mm")
    accumulate = "torch::autograd::AccumulateGrad"
    with trace.node(accumulate), trace.span(accumulate, **{"Input Dims": [[1024, 4096]]}):
        pass
    with trace.span(f"Optimizer.step#{optimizer}.step", "user_annotation"):
        trace.call("aten::add_")
    older = trace.analyze(tmp_path).allocations.filter(recorded=False)
    assert dict(older.select("category", pl.col("size") / MIB).rows()) == expected | {"workspace": 64}


def test_a_layout_that_does_not_fit_the_opening_total_is_not_used(tmp_path):
    trace = Trace(older=3000)
    trace.alloc(512, "aten::linear", tracked=True)
    with trace.node("MmBackward0"):
        trace.alloc(4096, "aten::mm")
    assert first_device(trace.analyze(tmp_path))["peak"]["by_category"]["before_capture"] == 3000


def test_blocks_before_a_late_history_mirror_the_gradients(tmp_path):
    snapshot = Snapshot()
    for size in (1000, 1000, 1000, 777):
        snapshot.alloc(size, frames=[])
    snapshot.entries.clear()
    snapshot.train_step(weight=1000)
    peak = first_device(snapshot.analyze(tmp_path))["peak"]
    assert peak["inferred_by_category"] == {"optimizer_state": 2000, "parameter": 1000}
    assert peak["by_category"]["before_capture"] == 777


def test_fetched_weights_are_known_where_zero3s_hooks_only_free(tmp_path):
    trace = Trace()
    weight = trace.alloc(4096, "aten::to")
    trace.call("aten::view")
    saved = trace.alloc(2048, "aten::addmm", tracked=True)
    with trace.node("AddmmBackward0"):
        trace.free(saved)
    with trace.node("PostBackwardFunctionModuleBackward"), trace.span("PostBackwardFunctionModuleBackward"):
        trace.free(weight)
    assert by_size(trace.analyze(tmp_path))[4096] == "parameter_gathered"


def test_zeros_copy_of_a_gradient_that_exceeds_the_bucket_is_a_gradient(tmp_path):
    snapshot, hook = Snapshot(), deepspeed("zero/stage_1_and_2.py:reduce_independent_p_g_buckets_and_remove_grads")
    saved, gradient = snapshot.alloc(3000, FORWARD), snapshot.alloc(9000, BACKWARD)
    bucket = snapshot.alloc(5000, deepspeed("zero/stage_1_and_2.py:setup_buckets"))
    for block in (snapshot.alloc(9001, hook), snapshot.alloc(700, hook), gradient, bucket, saved):
        snapshot.free(block, BACKWARD)
    found = by_size(snapshot.analyze(tmp_path))
    assert (found[9001], found[700]) == ("gradient", "temporary")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step_makes", "older", "expected"),
    [
        (32, 16 + 32 + 64, {"parameter": 16, "master_weight": 32, "optimizer_state": 64}),
        (0, 16 + 16 + 32 + 32, {"parameter": 16, "master_weight": 16, "optimizer_state": 32, "gradient": 32}),
        (0, 16 + 16 + 32 + 48, {"parameter": 16, "master_weight": 16, "optimizer_state": 32, "gradient": 48}),
    ],
    ids=["fp16-optimizer", "bf16-optimizer", "bf16-optimizer-keeping-grad"],
)
def test_a_traces_opening_total_at_stage_0_on_two_ranks(tmp_path, step_makes, older, expected):
    header = {"deviceProperties": [{"id": 0, "name": "NVIDIA H100"}], "distributedInfo": {"rank": 0, "world_size": 2}}
    trace = Trace(older=(older + 64) * MIB, **header)
    trace.alloc(512, "aten::linear", tracked=True)
    with trace.node("MmBackward0"):
        gradient = trace.alloc(16 * MIB, "aten::mm")
    with trace.node("torch::autograd::AccumulateGrad"):
        trace.free(gradient)
    flat = trace.alloc(step_makes * MIB or 512, "aten::cat")
    with trace.span("Optimizer.step#FusedAdam.step", "user_annotation"):
        trace.call("aten::add_")
    trace.free(flat)
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 0}, "bf16": {"enabled": true}}')
    rows = trace.analyze(tmp_path, tmp_path / "ds.json").allocations.filter(recorded=False)
    assert dict(rows.select("category", pl.col("size") / MIB).rows()) == expected | {"workspace": 64}
