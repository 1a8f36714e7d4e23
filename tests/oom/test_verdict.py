"""The cause of an out-of-memory error in a capture, and the figures that a log adds to it."""

import pytest

import tracekit
from tests.builders import (
    BACKWARD,
    BUILD,
    FIXTURES,
    FORWARD,
    GIB,
    MAIN,
    MIB,
    STEP,
    Snapshot,
    Trace,
    config,
    findings,
    first_device,
    forward_at,
    notes,
    oom_log,
    stack,
)


def oom(analysis):
    return first_device(analysis)["oom"]


def finding(analysis):
    return findings(analysis)["out-of-memory"]


def ten_layers(frames=FORWARD, **settings):
    snapshot = Snapshot(**settings)
    return snapshot, [snapshot.alloc(GIB, frames) for _ in range(10)]


def test_the_state_is_that_of_the_failure_not_of_the_peak_or_the_dump(tmp_path):
    snapshot = Snapshot()
    snapshot.free(snapshot.alloc(50 * GIB, BUILD))
    blocks = [snapshot.alloc(GIB, FORWARD) for _ in range(10)]
    snapshot.oom(GIB, free=7)
    for block in blocks:
        snapshot.free(block)
    verdict = oom(snapshot.analyze(tmp_path))
    assert (verdict["cause"], verdict["request_bytes"], verdict["by_category"]) == (
        "activations",
        GIB,
        {"activation": 10 * GIB},
    )
    assert (verdict["account"]["cached_bytes"], verdict["account"]["free_bytes"]) == (0, 7)
    assert verdict["site"] == "model.py:7"


def with_holes(count, size, pool=(0, 0), **settings):
    snapshot = Snapshot(**settings)
    snapshot.train_step()
    for _ in range(10):
        snapshot.alloc(GIB, FORWARD)
    for _ in range(count):
        snapshot.alloc(512, FORWARD, at=snapshot.reserve(size + 512, pool))
    return snapshot


def test_much_idle_cache_is_fragmentation(tmp_path):
    snapshot = with_holes(4, 700 * MIB)
    snapshot.oom(GIB)
    analysis = snapshot.analyze(tmp_path)
    assert (oom(analysis)["cause"], oom(analysis)["account"]["largest_hole_bytes"]) == ("fragmentation", 700 * MIB)
    assert "expandable_segments:True" in finding(analysis)["fix"]


def test_a_little_cache_is_not_fragmentation_even_if_it_would_cover_the_request(tmp_path):
    snapshot = with_holes(4, 100 * MIB)
    snapshot.oom(200 * MIB)
    assert oom(snapshot.analyze(tmp_path))["cause"] == "activations"


def test_a_little_cache_is_fragmentation_when_an_earlier_step_held_more(tmp_path):
    snapshot = Snapshot()
    snapshot.train_step(activation=11 * GIB)
    for _ in range(10):
        snapshot.alloc(GIB, FORWARD, at=snapshot.reserve(GIB + 40 * MIB))
    snapshot.oom(200 * MIB)
    assert oom(snapshot.analyze(tmp_path))["cause"] == "fragmentation"


def test_idle_blocks_of_a_private_pool_are_not_fragmentation(tmp_path):
    snapshot = with_holes(4, 700 * MIB, pool=(1, 0))
    snapshot.oom(GIB)
    assert oom(snapshot.analyze(tmp_path))["cause"] == "private_pools"


def test_expandable_segments_are_not_advised_when_on(tmp_path):
    snapshot = with_holes(4, 700 * MIB, expandable_segments=True)
    snapshot.oom(GIB)
    analysis = snapshot.analyze(tmp_path)
    assert oom(analysis)["cause"] == "fragmentation"
    assert "expandable" not in str(analysis)


@pytest.mark.parametrize("already", [False, True])
def test_checkpointing_is_advised_only_when_off(tmp_path, already):
    snapshot, _ = ten_layers(FORWARD[:1] + stack("~/torch/utils/checkpoint.py:checkpoint") * already + FORWARD[1:])
    snapshot.oom(GIB)
    assert ("checkpointing" in finding(snapshot.analyze(tmp_path))["fix"]) == (not already)


def test_offload_is_advised_only_where_off(tmp_path):
    sharded = stack("~/deepspeed/runtime/zero/partition_parameters.py:_post_init_method") + BUILD
    snapshot, _ = ten_layers(sharded)
    snapshot.oom(GIB, sharded)
    fix = finding(snapshot.analyze(tmp_path, config(tmp_path, stage=3, offload_optimizer={"device": "cpu"})))["fix"]
    assert "offload_param" in fix
    assert "offload_optimizer" not in fix
    assert "stage to 3" not in fix


def test_a_few_towering_tensors_are_a_large_allocation(tmp_path):
    snapshot, _ = ten_layers()
    snapshot.alloc(20 * GIB, forward_at(90))
    snapshot.oom(40 * GIB, forward_at(91))
    analysis = snapshot.analyze(tmp_path)
    assert oom(analysis)["cause"] == "large_allocation"
    assert "checkpointing (it saves 10.00 GiB at most)" in finding(analysis)["wont_help"]


def test_state_that_cannot_fit_outranks_the_activations_of_the_moment(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(12 * GIB, BUILD)
    for _ in range(40):
        snapshot.alloc(GIB // 4, FORWARD)
    snapshot.oom(GIB // 4)
    assert oom(snapshot.analyze(tmp_path))["cause"] == "model_state"


def test_a_failed_request_without_frames_keeps_the_running_phase(tmp_path):
    snapshot, _ = ten_layers()
    snapshot.alloc(512, BACKWARD)
    snapshot.oom(GIB, frames=[])
    assert oom(snapshot.analyze(tmp_path))["phase"] == "backward"


def test_older_memory_of_unknown_kind_leaves_the_cause_open(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(60 * GIB, frames=[])
    snapshot.entries.clear()
    snapshot.alloc(GIB, FORWARD)
    snapshot.oom(GIB)
    analysis = snapshot.analyze(tmp_path)
    assert oom(analysis)["cause"] == "undetermined"
    assert "to name all of it, record the job" in finding(analysis)["fix"]


def test_a_caught_error_is_a_warning(tmp_path):
    snapshot = Snapshot()
    snapshot.oom(90 * GIB)
    snapshot.train_step()
    analysis = snapshot.analyze(tmp_path)
    assert oom(analysis)["survived"]
    assert finding(analysis)["severity"] == "warning"


OURS = "Including non-PyTorch memory, this process has 11.00 GiB memory in use. "


@pytest.mark.slow
@pytest.mark.parametrize(
    ("middle", "free", "cause", "others"),
    [
        ("Process 77 has 68.90 GiB memory in use. " + OURS, "100.00 MiB", "other_process", 68.9),
        (OURS, "100.00 MiB", "other_process", 68.9),
        ("Process 77 has 11.00 GiB memory in use. 10.50 GiB allowed; ", "69.00 GiB", "activations", 0),
        ("Process 77 has 20.00 GiB memory in use. " + OURS + "10.50 GiB allowed; ", "49.00 GiB", "activations", 20),
        ("", "100.00 MiB", "undetermined", None),
    ],
    ids=["neighbour", "unlisted-neighbour", "own-pid-in-container", "cap-refused-it", "no-process-list"],
)
def test_the_log_completes_the_account(tmp_path, middle, free, cause, others):
    snapshot, _ = ten_layers()
    snapshot.oom(GIB, free=tracekit.units.parse_bytes(free))
    verdict = oom(snapshot.analyze(tmp_path, oom_log(tmp_path, middle=middle, free=free)))
    held = verdict["account"]["other_processes_bytes"]
    assert (verdict["cause"], held and round(held / GIB, 1)) == (cause, others)


def test_a_message_from_another_failure_is_not_used(tmp_path):
    snapshot, _ = ten_layers()
    snapshot.oom(GIB)
    analysis = snapshot.analyze(tmp_path, oom_log(tmp_path, allocated="33.00 GiB", middle=OURS))
    assert oom(analysis)["account"]["capacity_bytes"] is None
    assert "does not match" in notes(analysis)


def test_the_message_gives_the_segment_where_the_history_gives_the_request(tmp_path):
    snapshot, _ = ten_layers()
    snapshot.oom(3 * MIB)
    verdict = oom(snapshot.analyze(tmp_path, oom_log(tmp_path, request="20.00 MiB")))
    assert (verdict["request_bytes"], verdict["account"]["capacity_bytes"]) == (3 * MIB, 80 * GIB)


def test_the_rank_that_failed_comes_first_even_if_only_the_log_knows_it(tmp_path):
    snapshot, _ = ten_layers()
    analysis = tracekit.analyze(snapshot.save(tmp_path, "rank0.pickle"), oom_log(tmp_path, prefix="[rank5]: "))
    assert [(d["rank"], d["oom"] is not None) for d in analysis.to_dict()["devices"]] == [(5, True), (0, False)]


def test_a_trace_that_fails_far_below_capacity_does_not_guess(tmp_path):
    trace = Trace(deviceProperties=[{"id": 0, "totalGlobalMem": 80 * GIB}])
    for _ in range(10):
        trace.alloc(GIB, "aten::linear")
    trace.memory(GIB, "[OutOfMemory]")
    analysis = trace.analyze(tmp_path)
    assert oom(analysis)["cause"] == "undetermined"
    assert "log" in finding(analysis)["fix"]


def keeping(steps, size=MIB, window=None):
    snapshot, kept = Snapshot(), []
    for _ in range(steps):
        kept.append(snapshot.alloc(size, forward_at(33)))
        snapshot.train_step()
        if window and len(kept) > window:
            snapshot.free(kept.pop(0))
    return snapshot


def test_growth_is_a_warning_that_names_the_site(tmp_path):
    growth = findings(keeping(5).analyze(tmp_path))["memory-growth"]
    assert (growth["severity"], growth["title"]) == ("warning", "Memory grows by 1.0 MiB with each forward pass")
    assert "model.py:33" in growth["fix"]


@pytest.mark.parametrize(
    "snapshot",
    [keeping(9, size=4), keeping(9, window=1), keeping(12, window=4)],
    ids=["scalars", "last-output", "queue"],
)
def test_what_is_not_growth(tmp_path, snapshot):
    assert "memory-growth" not in findings(snapshot.analyze(tmp_path))


def test_growth_that_ends_in_failure_is_a_leak(tmp_path):
    snapshot = keeping(6, size=GIB)
    snapshot.oom(GIB)
    analysis = snapshot.analyze(tmp_path)
    assert oom(analysis)["cause"] == "leak"
    assert list(findings(analysis)) == ["out-of-memory"]


def test_evaluation_with_autograd_on_is_a_leak_of_whole_graphs(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(512, STEP)
    for _ in range(5):
        snapshot.alloc(512, MAIN)
        for line in range(8):
            snapshot.alloc(100 * MIB, forward_at(line + 1))
    snapshot.oom(100 * MIB)
    analysis = snapshot.analyze(tmp_path)
    assert oom(analysis)["cause"] == "leak"
    assert "no_grad" in finding(analysis)["fix"]


def test_a_log_whose_cache_barely_covers_the_request_does_not_prove_fragmentation():
    assert oom(tracekit.analyze(FIXTURES / "oom-state-capped/rank0.log"))["cause"] == "model_state"


def test_a_request_that_dwarfs_everything_after_a_step_is_not_model_state(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(GIB, BUILD)
    snapshot.train_step()
    snapshot.oom(900 * GIB, MAIN)
    found = oom(snapshot.analyze(tmp_path))
    assert (found["cause"], found["phase"]) == ("large_allocation", "between")


@pytest.mark.parametrize(("size", "told"), [(30, True), (10, False)])
def test_a_batch_far_larger_than_the_one_before_is_named(tmp_path, size, told):
    snapshot = Snapshot()
    snapshot.alloc(GIB, BUILD)
    for _ in range(2):
        snapshot.train_step(activation=10 * GIB, weight=GIB)
    snapshot.oom(size * GIB)
    finding = findings(snapshot.analyze(tmp_path))["out-of-memory"]
    assert ("this batch is 3.0x the size of the largest before it" in finding["title"]) == told
    assert ("truncate its longest samples" in finding["fix"]) == told
