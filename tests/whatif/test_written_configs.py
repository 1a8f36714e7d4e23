"""What a written config holds, and what its notes ask for. tests/applied/ has real DeepSpeed run such configs."""

import copy
import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.advice import codes
from tests.builders import FIXTURES
from tests.configs import (
    AUTO_BATCH,
    MICRO,
    SMALL_BUCKET,
    STEPS,
    TOTAL,
    TRAINER,
    edits_beside,
    fix_with,
    said,
    with_zero,
    write,
)
from tracekit.errors import TracekitError
from tracekit.frameworks.deepspeed.config import Origin
from tracekit.whatif.configs import batch
from tracekit.whatif.configs.origin import HAND_IT_OVER
from tracekit.whatif.configs.zero import (
    DROP_CPU_ADAM,
    KEEPS_ITS_OPTIMIZER,
    NEEDS_CPU_ADAM,
    REMOVED,
    SLOW_HOST_OPTIMIZER,
)

GATHER = "stage3_gather_16bit_weights_on_model_save"
CPU = {"device": "cpu"}
ADAM = {"optimizer": {"type": "AdamW", "params": {}}}
POWERS = st.sampled_from([1, 2, 4, 8])


def zero_of(document, **change):
    return write(document, **change).document["zero_optimization"]


def resolved_batch(document, ranks):
    """Returns the micro-batch and the global batch, by DeepSpeed's rules for the keys that are left out."""
    micro, steps, total = (document.get(key) for key in (MICRO, STEPS, TOTAL))
    micro = micro or total // (ranks * (steps or 1))
    steps = steps or (total // (micro * ranks) if total else 1)
    assert total in (None, micro * steps * ranks)
    return micro, micro * steps * ranks


@given(POWERS, POWERS, POWERS, POWERS, POWERS, st.sets(st.sampled_from([MICRO, STEPS, TOTAL]), min_size=1))
def test_the_global_batch_is_kept_or_the_change_is_refused(micro, steps, ranks, new_micro, new_ranks, keys):
    assume(MICRO in keys or TOTAL in keys)
    values = {MICRO: micro, STEPS: steps, TOTAL: micro * steps * ranks}
    document = {key: values[key] for key in keys} | {"zero_optimization": {"stage": 2}}
    present, total = resolved_batch(document, ranks)
    change = {"ranks": ranks, "micro_batch": f"{new_micro / present}x", "world_size": new_ranks}
    if total % (new_micro * new_ranks):
        with pytest.raises(TracekitError, match="cannot be kept"):
            write(document, **change)
    else:
        assert resolved_batch(write(document, **change).document, new_ranks) == (new_micro, total)


@pytest.mark.parametrize("ranks", [8, None])
def test_stage_0_on_8_ranks_with_only_the_global_batch_keeps_it(ranks):
    written = write({TOTAL: 64, "zero_optimization": {"stage": 0}}, ranks=ranks, micro_batch="0.25x")
    assert resolved_batch(written.document, 8) == (2, 64)


def test_an_accumulation_is_written_only_if_it_keeps_the_global_batch():
    assert write(with_zero(2), micro_batch=2, gradient_accumulation_steps=2).document[STEPS] == 2
    with pytest.raises(TracekitError, match="would change the global batch"):
        write(with_zero(2), micro_batch=2, gradient_accumulation_steps=4)


def test_a_scripts_own_loader_is_named_with_its_new_size():
    written = write(with_zero(2, {MICRO: 8}), micro_batch=2)
    assert (written.document[MICRO], written.document[STEPS]) == (2, 4)
    assert edits_beside(with_zero(2, {MICRO: 8}), micro_batch=2) == ["batch_size=2"]


def test_auto_and_unknown_blocks_stay_and_the_trainers_arguments_are_named():
    document = with_zero(2, AUTO_BATCH | {"wandb": {"project": "é"}, "new_block": [1, {"a": None}]})
    written = write(document, frameworks=TRAINER, ran={MICRO: 8, STEPS: 3}, micro_batch=2)
    assert written.document == document
    # Without stacks, only the config's "auto" shows the Trainer.
    for frameworks in (TRAINER, ()):
        edits = edits_beside(document, frameworks=frameworks, ran={MICRO: 8, STEPS: 3}, micro_batch=2)
        assert edits == ["per_device_train_batch_size=2", "gradient_accumulation_steps=12"]


def test_lightning_gets_no_accumulation_in_its_config():
    written = write(with_zero(2), frameworks=["lightning"], micro_batch=2)
    assert STEPS not in written.document
    edits = edits_beside(with_zero(2), frameworks=["lightning"], micro_batch=2)
    assert edits == ["batch_size=2", "accumulate_grad_batches=PRESENT * 2"]


@pytest.mark.parametrize("origin", [Origin.RECORDED_VALUES, Origin.LOG])
def test_values_that_the_trainer_filled_in_are_auto_again(origin):
    document = with_zero(2, {STEPS: 2, TOTAL: 16, "gradient_clipping": 1.0, "steps_per_print": "inf"})
    written = write(document, frameworks=TRAINER, origin=origin, micro_batch=2)
    assert written.document == with_zero(2, AUTO_BATCH | {"gradient_clipping": "auto"})
    assert "TrainingArguments" in said(written, HAND_IT_OVER)["how"]


def test_stage_3_gathers_on_save_under_one_name():
    zero = zero_of(with_zero(2, stage3_gather_fp16_weights_on_model_save=False), zero_stage=3)
    assert zero == {"stage": 3, GATHER: True, **SMALL_BUCKET}


def test_what_the_new_stage_rejects_is_removed_and_named():
    down = write(with_zero(3, offload_optimizer=CPU | {"ratio": 0.9}), zero_stage=2)
    assert down.document["zero_optimization"]["offload_optimizer"] == CPU
    assert said(down, REMOVED)["key"] == "offload_optimizer.ratio"
    assert "compute_grad_norm" not in zero_of(with_zero(2, compute_grad_norm=False), zero_stage=3)
    assert zero_of(with_zero(2, compute_grad_norm=False), zero_stage=1)["compute_grad_norm"] is False


def test_a_setting_that_shapes_the_training_is_never_removed():
    with pytest.raises(TracekitError, match="prescale_gradients needs a stage below 2"):
        write(with_zero(1, {"prescale_gradients": True}), zero_stage=2)


def test_nvme_keeps_its_path_and_gives_way_to_the_host_below_stage_3():
    nvme = {"device": "nvme", "nvme_path": "/scratch"}
    assert zero_of(with_zero(3, offload_optimizer=nvme), reduce_bucket_size=5)["offload_optimizer"] == nvme
    assert zero_of(with_zero(3, offload_optimizer=nvme), zero_stage=2)["offload_optimizer"] == nvme | CPU


@pytest.mark.parametrize(
    ("outside", "frameworks", "kinds"),
    [
        ({}, (), [NEEDS_CPU_ADAM]),
        (ADAM, (), []),
        ({}, TRAINER, [KEEPS_ITS_OPTIMIZER]),
        ({"zero_force_ds_cpu_optimizer": False}, (), [SLOW_HOST_OPTIMIZER]),
    ],
)
def test_offload_says_what_it_asks_of_whoever_builds_the_optimizer(outside, frameworks, kinds):
    written = write(with_zero(2, outside), frameworks=frameworks, offload_optimizer="cpu")
    assert [note.kind for note in written.notes] == kinds


def test_offload_turned_off_warns_of_a_scripts_cpu_adam():
    written = write(with_zero(2, offload_optimizer=CPU), offload_optimizer="none")
    assert (written.document, [note.kind for note in written.notes]) == (with_zero(2), [DROP_CPU_ADAM])


def test_pinning_is_set_in_each_block_that_offloads():
    zero = zero_of(with_zero(3, offload_optimizer=CPU, offload_param=CPU), pin_memory=False)
    assert zero["offload_optimizer"] == zero["offload_param"] == CPU | {"pin_memory": False}


def test_what_a_config_cannot_hold_is_named_and_changes_nothing_in_it():
    written = write(with_zero(2), frameworks=TRAINER, checkpointing=True, expandable_segments=True)
    assert written.document == with_zero(2)
    assert edits_beside(with_zero(2), frameworks=TRAINER, checkpointing=True, expandable_segments=True) == [
        "gradient_checkpointing=True",
        'gradient_checkpointing_kwargs={"use_reentrant": False}',
        "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    ]


def test_a_change_that_has_no_line_to_paste_is_told_in_words():
    (caveat,) = fix_with(with_zero(2), sequence_length="0.5x").caveats
    assert "sequence_length to 0.5x" in caveat


def test_the_jobs_own_document_is_not_changed():
    document = with_zero(2, offload_optimizer=CPU)
    before = copy.deepcopy(document)
    write(document, zero_stage=3, micro_batch=1, pin_memory=True)
    assert document == before


def test_a_real_trainer_jobs_config_keeps_every_auto(cli, tmp_path):
    run, target = FIXTURES / "trainer-zero2", tmp_path / "new.json"
    result = cli("whatif", run, "--set=micro_batch=0.5x", "--write-config", target, "--json")
    assert json.loads(target.read_text()) == json.loads((run / "ds_config.json").read_text())
    assert codes(json.loads(result.stdout)["fix"])["script"][0].startswith("per_device_train_batch_size=")


def test_an_unstated_accumulation_that_may_not_divide_is_said():
    written = write(with_zero(2, AUTO_BATCH), frameworks=TRAINER, micro_batch="2x")
    assert said(written, batch.STEPS_MAY_NOT_DIVIDE) == {"seen": 1}


@pytest.mark.slow
def test_the_prediction_is_for_the_config_as_written_whose_numbers_keep_their_types(cli, tmp_path):
    run, own, target = FIXTURES / "zero2-llama-530m", tmp_path / "ds.json", tmp_path / "new.json"
    kept = {"betas": [0.0, 0.99], "limit": float("inf")}
    own.write_text(json.dumps(json.loads((run / "ds_config.json").read_text()) | {"mine": kept}, indent=1))
    question = ("whatif", run / "rank0.snapshot.pickle.gz", own, "--set=micro_batch=0.5x", "--json")
    printed, accumulated, alone = (
        json.loads(cli(*question, *more).stdout)["peak_bytes"]
        for more in (["--write-config", target], [f"--set={STEPS}=2"], [])
    )
    assert printed == accumulated > alone
    document = json.loads(target.read_text())
    assert (document[STEPS], repr(document["mine"])) == (2, repr(kept))


@pytest.mark.slow
def test_a_fix_that_lies_in_the_script_alone_writes_nothing(cli, tmp_path):
    result = cli("whatif", FIXTURES / "oom-leak", "--write-config", tmp_path / "new.json")
    assert "no fix lies in the config alone" in result.stderr
    assert list(tmp_path.iterdir()) == []
