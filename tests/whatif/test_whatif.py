"""What `whatif` predicts, refuses and writes, through the library and the command."""

import gzip
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracekit
from benchmarks import accuracy
from tests.builders import BACKWARD, BUILD, FIXTURES, FORWARD, GIB, MIB, Snapshot, findings, first_device, oom_log
from tests.whatif.jobs import analysed, snapshot_alone

BASE = FIXTURES / "zero2-llama-530m"


def base():
    return analysed(BASE.name)


def one_step(folder):
    snapshot = Snapshot()
    snapshot.alloc(10 * MIB, BUILD)
    for _ in range(2):
        snapshot.train_step(activation=30 * MIB, weight=10 * MIB)
    return snapshot.analyze(folder)


def test_activations_scale_with_the_batch_and_the_rest_does_not(tmp_path):
    assert one_step(tmp_path).whatif(micro_batch="2x").to_dict()["by_category"] == {
        "activation": 60 * MIB,
        "gradient": 10 * MIB,
        "parameter": 10 * MIB,
    }


def test_no_change_gives_the_measured_peak_and_reserved():
    found, peak = base().whatif().to_dict(), first_device(base())["peak"]
    assert (found["peak_bytes"], found["reserved_bytes"]) == (peak["bytes"], peak["reserved_bytes"])
    assert not any("departs" in note for note in found["notes"])


def test_the_peak_moves_to_the_optimizer_step_when_activations_shrink():
    found = base().whatif(world_size=1, micro_batch=1, checkpointing=True).to_dict()
    assert (base().whatif().to_dict()["phase"], found["phase"]) == ("backward", "optimizer")


def test_present_settings_are_inferred_without_a_config():
    present = snapshot_alone(BASE.name).whatif().to_dict()["present"]
    assert present == base().whatif().to_dict()["present"]
    assert [present[key] for key in ("micro_batch", "sequence_length", "world_size", "zero_stage")] == [4, 1024, 8, 2]


def test_offload_gives_host_memory():
    found = base().whatif(offload_optimizer="cpu").to_dict()
    assert found["host_bytes"] == pytest.approx(16 * 529.6e6 / 8, rel=0.01)
    assert base().whatif().to_dict()["host_bytes"] is None


@pytest.mark.slow
@pytest.mark.parametrize(("capacity", "fits"), [(None, None), ("80GiB", True), ("6GiB", False)])
def test_fit(capacity, fits):
    assert base().whatif(capacity=capacity).fits is fits


@pytest.mark.slow
def test_the_largest_micro_batch_fits_and_the_next_is_not_sure_to():
    largest = base().whatif(capacity="24GiB").to_dict()["largest_micro_batch"]
    fits = [base().whatif(capacity="24GiB", micro_batch=batch).fits for batch in (largest, largest + 1)]
    assert fits[0] is True
    assert fits[1] is not True


@pytest.mark.slow
@settings(max_examples=15)
@given(
    changes=st.fixed_dictionaries(
        {"micro_batch": st.integers(1, 16), "zero_stage": st.integers(1, 3)},
        optional={
            "sequence_length": st.sampled_from([128, 4096]),
            "world_size": st.sampled_from([1, 3, 64]),
            "checkpointing": st.booleans(),
            "offload_optimizer": st.booleans(),
            "reduce_bucket_size": st.sampled_from([1000, 10**9]),
            "overlap_comm": st.booleans(),
            "expandable_segments": st.booleans(),
            "max_split_size_mb": st.sampled_from([64, 512]),
        },
    )
)
def test_any_combination_adds_up_and_a_larger_batch_never_needs_less(changes):
    found = base().whatif(**changes).to_dict()
    assert sum(found["by_category"].values()) == found["peak_bytes"] <= found["reserved_bytes"]
    assert found["range_bytes"][0] <= found["peak_bytes"] <= found["range_bytes"][1]
    assert base().whatif(**changes | {"micro_batch": changes["micro_batch"] + 1}).peak_bytes >= found["peak_bytes"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "microbatch=2"], "Did you mean micro_batch?"),
        (["--set", "micro_batch=0"], "makes no sense"),
        (["--set", "micro_batch=2.5"], "whole number"),
        (["--set", "zero_stage=4"], "from 0 to 3"),
        (["--set", "checkpointing=maybe"], "true or false"),
        (["--set", "micro_batch"], "KEY=VALUE"),
        (["--set", "micro_batch=1", "--set", "micro_batch=2"], "set twice"),
        (["--set", "offload_param=cpu"], "Add zero_stage=3"),
        (["--capacity", "80"], "with its unit"),
    ],
)
def test_nonsense_is_refused(cli, arguments, words):
    result = cli("whatif", BASE, *arguments, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        ("oom-buckets/rank0.log", {}, "no history"),
        ("mlp-plain/rank0.trace.json.gz", {"expandable_segments": True}, "a trace cannot drive"),
        ("mlp-plain/rank0.snapshot.pickle.gz", {"sequence_length": 8}, "does not show the present value"),
        ("mlp-plain/rank0.snapshot.pickle.gz", {"offload_optimizer": "cpu"}, "no ZeRO stage"),
        ("fsdp2-llama/rank0.snapshot.pickle.gz", {"zero_stage": 3}, "uses FSDP"),
    ],
)
def test_what_a_capture_cannot_support_is_refused(path, change, words):
    with pytest.raises(tracekit.TracekitError, match=words):
        analysed(path).whatif(**change)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "ranks"), [("zero2-offload-accumulate", 8), ("zero1-offload-gpt2", 8), ("t5-zero2-offload", 1)]
)
def test_an_offloaded_jobs_ranks_show_in_the_norms_that_it_takes(case, ranks):
    analysis = snapshot_alone(case)
    assert analysis.whatif(offload_optimizer="none").to_dict()["present"]["world_size"] == ranks
    assert "master_weight" not in first_device(analysis)["peak"]["by_category"]


def test_state_does_not_come_back_from_the_host_for_an_unknown_number_of_ranks(tmp_path):
    snapshot = pickle.loads(gzip.decompress((FIXTURES / "zero1-offload-gpt2/rank0.snapshot.pickle.gz").read_bytes()))
    _, rename_functions = accuracy.VARIANTS["snapshot, DeepSpeed's functions renamed"]
    rename_functions(snapshot)
    (tmp_path / "snapshot").write_bytes(pickle.dumps(snapshot))
    with pytest.raises(tracekit.TracekitError, match="number of ranks"):
        tracekit.analyze(tmp_path).whatif(offload_optimizer="none")


def test_a_failure_in_set_up_gets_no_number(tmp_path):
    snapshot = Snapshot()
    snapshot.alloc(GIB, BUILD)
    snapshot.oom(GIB, BUILD)
    analysis = snapshot.analyze(tmp_path, oom_log(tmp_path, allocated="1.00 GiB"))
    assert first_device(analysis)["oom"]["need"] is None
    with pytest.raises(tracekit.TracekitError, match="before its first forward pass"):
        analysis.whatif(micro_batch="0.5x")


def test_a_recording_that_the_model_does_not_reproduce_is_said_to_be_so(tmp_path):
    snapshot = Snapshot()
    snapshot.free(snapshot.alloc(512, FORWARD, at=snapshot.reserve(2 * MIB) + 4096), BACKWARD)
    assert "departs from this recording at event 1" in " ".join(snapshot.analyze(tmp_path).whatif().to_dict()["notes"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "fix"),
    [
        ("oom-activations-capped", {"micro_batch": 2, "gradient_accumulation_steps": 4}),
        ("oom-logits-capped", {"micro_batch": 1, "gradient_accumulation_steps": 4}),
        ("oom-state-capped", {"offload_optimizer": "cpu"}),
        ("oom-zero3-bucket-capped", {"reduce_bucket_size": 10**7}),
        ("oom-gathered", {"stage3_max_reuse_distance": 10**9}),
        ("oom-fragmentation", {"expandable_segments": True}),
    ],
)
def test_the_verdicts_first_fix_is_one_that_the_job_then_ran_with(case, fix):
    analysis = analysed(case)
    first = first_device(analysis)["oom"]["fixes"][0]
    assert first["set"] == fix
    assert first["fits"] is not False
    assert findings(analysis)["out-of-memory"]["fix"].startswith(first["fix"])


def test_a_move_to_zero_2_that_really_failed_in_set_up_is_said_not_to_fit():
    analysis = analysed("oom-backward-capped")
    found = analysis.whatif(zero_stage=2, reduce_bucket_size=5e7, offload_optimizer="cpu").to_dict()
    assert (found["fits"], found["phase"]) == (False, "setup")


def test_accumulation_holds_gradients_through_the_passes():
    more = base().whatif(gradient_accumulation_steps=4).peak_bytes - base().whatif().peak_bytes
    assert more == pytest.approx(2 * 529.6e6 / 8, rel=0.01)
    accumulating = snapshot_alone("zero2-accumulate")
    assert accumulating.whatif(gradient_accumulation_steps=1).peak_bytes < accumulating.whatif().peak_bytes


def test_no_setting_is_offered_for_a_leak():
    assert [fix["set"] for fix in first_device(analysed("oom-leak"))["oom"]["fixes"]] == [{}]


def written(cli, folder, source, *settings):
    result = cli("whatif", *source, *(f"--set={one}" for one in settings), "--write-config", folder / "new.json")
    return json.loads((folder / "new.json").read_text()) if result.exit_code == 0 else result.stderr


def test_the_written_config_keeps_the_global_batch_and_everything_else(cli, tmp_path):
    before = json.loads((BASE / "ds_config.json").read_text())
    assert written(cli, tmp_path, [BASE], "micro_batch=1", "world_size=16", "offload_optimizer=cpu") == before | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "zero_optimization": before["zero_optimization"] | {"offload_optimizer": {"device": "cpu", "pin_memory": True}},
    }


@pytest.mark.parametrize(
    "changes",
    [
        {"micro_batch": 2},
        {"gradient_accumulation_steps": 3},
        {"world_size": 16},
        {"micro_batch": 2, "gradient_accumulation_steps": 2},
    ],
    ids=str,
)
def test_pasted_edits_leave_the_global_batch_the_product_of_the_other_three(tmp_path, changes):
    config = json.loads((BASE / "ds_config.json").read_text()) | {"train_batch_size": 32}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    analysis = tracekit.analyze(BASE / "rank0.snapshot.pickle.gz", tmp_path / "ds.json")
    for edit in analysis.whatif(**changes).to_dict()["fix"]["edits"]:
        if edit["where"] == "config":
            config |= json.loads(f"{{{edit['code']}}}")
    per_rank = config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"]
    assert config["train_batch_size"] == per_rank * changes.get("world_size", 8)


def test_a_batch_that_cannot_keep_the_global_one_writes_nothing(cli, tmp_path):
    assert "global batch of 32 cannot be kept" in written(cli, tmp_path, [BASE], "micro_batch=3")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_with_no_change_chosen_the_best_fix_is_written(cli, tmp_path):
    zero = written(cli, tmp_path, [FIXTURES / "oom-gathered"])["zero_optimization"]
    assert (zero["stage3_max_reuse_distance"], zero["stage3_max_live_parameters"]) == (10**9, 10**9)


def test_the_users_config_is_never_written_over(cli, tmp_path):
    (tmp_path / "new.json").write_text(text := (BASE / "ds_config.json").read_text())
    source = [BASE / "rank0.snapshot.pickle.gz", tmp_path / "new.json"]
    assert "one of the inputs" in written(cli, tmp_path, source, "micro_batch=2")
    assert (tmp_path / "new.json").read_text() == text


@pytest.mark.parametrize(
    ("case", "present"),
    [("fsdp2-llama", [4, 1024, 8]), ("ddp-gpt2", [4, 512, None]), ("t5-plain", [None, None, 1])],
)
def test_what_the_blocks_do_not_prove_is_left_unknown(case, present):
    found = snapshot_alone(case).whatif().to_dict()["present"]
    assert [found[key] for key in ("micro_batch", "sequence_length", "world_size")] == present


def test_an_inferred_batch_is_said_to_be():
    found = snapshot_alone(BASE.name).whatif(micro_batch=8).to_dict()
    assert any("present micro_batch, 4, is inferred" in note for note in found["notes"])


@pytest.mark.slow
def test_a_category_of_the_users_own_changes_no_prediction_and_no_cause():
    rule = tracekit.Rule("mine", "in_the_model", file="modeling_llama.py", phase="forward")
    assert tracekit.analyze(BASE, rules=rule).whatif(micro_batch=8).to_dict() == base().whatif(micro_batch=8).to_dict()
    oom = first_device(tracekit.analyze(FIXTURES / "oom-activations-capped", rules=rule))["oom"]
    assert (oom["cause"], next(iter(oom["by_category"]))) == ("activations", "in_the_model")


@pytest.mark.slow
def test_under_an_unknown_cap_a_job_just_above_what_was_reserved_may_fit():
    analysis = snapshot_alone("oom-logits-capped")
    assert [analysis.whatif(micro_batch=batch).fits for batch in (1, 4)] == [None, False]
