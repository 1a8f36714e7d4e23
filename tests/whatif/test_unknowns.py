"""What the input does not show stays unknown, and never yields "fits" where it could decide."""

import json

import pytest

import tracekit
from tests.builders import FIXTURES, GIB, MIB, first_device, notes
from tests.oom.jobs import Job, main
from tests.whatif.cut_short import Recording, sidecar
from tests.whatif.jobs import analysed, snapshot_alone

FORWARD_CALL = "module.py:_call_impl"
SHARDING = main(12, "~/torch/distributed/fsdp/_fully_shard/_fsdp_param.py:_init_sharded_param")


def present_ranks(analysis):
    return analysis.whatif().to_dict()["present"]["world_size"]


def test_fsdp_that_never_held_the_whole_model_has_unknown_ranks(tmp_path):
    """On the meta device a model makes no blocks, and to_empty() then makes this rank's shards."""
    job = Job()
    job.build()
    job.free(job.alloc(MIB, SHARDING), SHARDING)
    job.train()
    analysis = job.analyze(tmp_path)
    assert present_ranks(analysis) is None
    with pytest.raises(tracekit.TracekitError, match="number of ranks"):
        analysis.whatif(world_size=16)


@pytest.mark.parametrize(("whole_per_shard", "ranks"), [(4, 4), (4.6, None)])
def test_ranks_are_counted_by_the_weights_that_were_sharded_alone(tmp_path, whole_per_shard, ranks):
    job = Job()
    job.build(line=9)  # This model is frozen, and stays whole.
    for weight in job.build():
        job.alloc(round(job.live[weight][0] / whole_per_shard), SHARDING)
        job.free(weight, SHARDING)
    job.train()
    assert present_ranks(job.analyze(tmp_path)) == ranks


def test_stage_0_does_not_turn_an_fsdp_job_into_deepspeeds():
    analysis = snapshot_alone("fsdp2-llama")
    assert analysis.whatif(zero_stage=0).to_dict()["by_category"] == analysis.whatif().to_dict()["by_category"]


@pytest.mark.slow
def test_fsdp_fits_on_more_ranks_only_if_the_input_states_the_present_ones(tmp_path):
    """Sizes show 8 shards, and under hybrid sharding 16 ranks would leave as much."""
    assert present_ranks(snapshot_alone("fsdp2-llama")) == 8
    assert snapshot_alone("fsdp2-llama").whatif(world_size=16, gpu="H100").fits is None
    for stated, fits in ((8, True), (16, None)):
        analysis = tracekit.analyze(FIXTURES / "fsdp2-llama", sidecar(tmp_path, world_size=stated))
        assert analysis.whatif(world_size=32, gpu="H100").fits is fits


@pytest.mark.slow
@pytest.mark.parametrize("case", ["zero2-lora", "zero3-lora"])
@pytest.mark.parametrize("library", ["peft/", "own_adapters/"])
def test_frozen_weights_do_not_count_as_ranks(tmp_path, case, library):
    """Both jobs ran on 4 ranks. Here they fail before any gradient shows which weights are trained."""
    recording = Recording(case).renaming("peft/", library)
    recording.failing_at(recording.first(FORWARD_CALL) + 60)
    found, whole = (
        first_device(one)["model_state"] for one in (tracekit.analyze(recording.save(tmp_path)), snapshot_alone(case))
    )
    assert found["world_size"] == 4
    assert found["parameters"] == pytest.approx(whole["parameters"], rel=0.001)


def test_an_adapters_few_copies_do_not_halve_the_ranks():
    assert present_ranks(snapshot_alone("zero2-lora")) == 4


@pytest.mark.slow
def test_a_weight_that_is_cast_as_it_is_built_counts_once():
    recorded = analysed("recorded-zero3-oom")
    assert present_ranks(snapshot_alone("recorded-zero3-oom")) == present_ranks(recorded) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("case", "ranks"), [("oom-state-capped", 2), ("oom-activations-capped", 8)])
def test_a_job_never_fits_on_the_ranks_that_it_died_on(case, ranks):
    assert present_ranks(snapshot_alone(case)) is None
    assert snapshot_alone(case).whatif(world_size=ranks).fits is False
    with_config = analysed(case)
    assert snapshot_alone(case).whatif().peak_bytes == pytest.approx(with_config.whatif().peak_bytes, rel=0.01)


def test_unknown_ranks_do_not_shrink_the_optimizers_state():
    """Without its config this job's 4 ranks could be 2, with 32-bit weights."""
    state = [
        analysis.whatif(world_size=1).to_dict()["by_category"]["optimizer_state"]
        for analysis in (snapshot_alone("zero2-ds015"), analysed("zero2-ds015"))
    ]
    assert state[0] == pytest.approx(state[1], rel=0.01)


def test_deepspeed_without_zero_may_have_any_number_of_ranks():
    analysis = analysed("fp16-optimizer")
    assert present_ranks(analysis) is None
    # One rank would hold at most 1.3 GiB outside torch, and several up to 4.2.
    assert analysis.whatif(capacity=analysis.whatif().peak_bytes + 2 * GIB).fits is None


@pytest.mark.slow
def test_offload_needs_no_number_of_ranks_where_it_leaves_no_shard_on_the_gpu():
    analysis = snapshot_alone("ddp-gpt2")
    assert analysis.whatif(zero_stage=2, offload_optimizer="cpu", gpu="H100").fits is True
    with pytest.raises(tracekit.TracekitError, match="number of ranks"):
        analysis.whatif(zero_stage=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("zero1-llama", {"gradient_accumulation_steps": 2}),  # Its stacks are those of stage 2 as well.
        ("zero1-offload-gpt2", {"gradient_accumulation_steps": 2}),
        ("oom-activations-capped", {"micro_batch": "0.25x"}),
        ("oom-zero3-bucket-capped", {}),
    ],
)
def test_the_range_without_a_config_reaches_as_high_as_with_it(case, changes):
    with_config = tracekit.analyze(FIXTURES / case / "rank0.snapshot.pickle.gz", FIXTURES / case / "ds_config.json")
    without, known = (one.whatif(**changes).to_dict()["range_bytes"][1] for one in (snapshot_alone(case), with_config))
    assert without >= known


@pytest.mark.slow
def test_a_first_pass_that_failed_may_be_one_of_several_in_a_step(tmp_path):
    """From the second on, the gradients are held through the forward pass too."""
    recording = Recording("zero2-llama-530m")
    recording.failing_at(next(at for at, event in enumerate(recording.events) if at > 900 and not event["frames"]))
    config = json.loads((FIXTURES / "zero2-llama-530m/ds_config.json").read_text())

    def highest(steps):
        (tmp_path / "ds.json").write_text(json.dumps(config | {"gradient_accumulation_steps": steps}))
        return tracekit.analyze(recording.save(tmp_path), tmp_path / "ds.json").whatif().to_dict()["range_bytes"][1]

    assert highest("auto") == highest(2) > highest(1)


@pytest.mark.slow
def test_a_verdict_that_a_gap_decides_names_the_gap():
    """Its buckets are never seen. The config has small ones, and DeepSpeed's default would not fit."""
    changes = {"micro_batch": 1, "gradient_accumulation_steps": 8}
    assert analysed("oom-activations-capped").whatif(**changes).fits is True
    prediction = snapshot_alone("oom-activations-capped").whatif(**changes)
    assert prediction.fits is None
    assert "does not show: DeepSpeed's settings" in notes(prediction)


@pytest.mark.slow
def test_tune_promises_nothing_that_whatif_doubts():
    analysis = snapshot_alone("oom-activations-capped")
    for candidate in analysis.tune().to_dict()["candidates"]:
        assert candidate["fits"] == analysis.whatif(**candidate["set"]).fits
        assert not candidate["fits"] or candidate["range_bytes"][1] <= analysis.whatif().to_dict()["available_bytes"]
