"""`tracekit plan` on a transformers config: its settings, its limits, its fixes and what it saves."""

import json

import pytest

import tracekit
from tests.builders import FIXTURES
from tests.dry_run.models import LLAMA, RUNS, notes_of, plan_llama, saved
from tracekit.units import GIB

WIDE = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "num_attention_heads": 16}
BF16 = {"bf16": {"enabled": True}}


def zero(stage, **more):
    return BF16 | {"zero_optimization": {"stage": stage, **more}}


def test_the_command_prints_what_the_library_returns(tmp_path, cli):
    result = cli("plan", saved(tmp_path, LLAMA), "--gpu", "L4", "--set", "sequence_length=256", "--json")
    assert json.loads(result.stdout) == plan_llama(tmp_path, gpu="L4").to_dict()
    assert json.loads(result.stdout)["simulated"] is True


def test_without_a_gpu_there_is_no_verdict_and_never_a_step_time(tmp_path):
    plan = plan_llama(tmp_path)
    assert (plan.fits, plan.step_ms) == (None, None)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (LLAMA, {}),
        (LLAMA, {"attention": "eager"}),
        (LLAMA | {"model_type": "mistral", "architectures": None, "sliding_window": 1024}, {}),
        ({"model_type": "t5", "d_model": 128, "num_layers": 2, "vocab_size": 1000}, {}),
    ],
)
def test_the_largest_batch_and_length_fit_and_half_as_much_again_does_not(tmp_path, config, settings):
    def plan(**sizes):
        given = {"sequence_length": 256, "padding": False} | settings | sizes
        return tracekit.plan(saved(tmp_path, config), capacity=4 * GIB, **given)

    found = plan().to_dict()
    for key, largest in (("micro_batch", "largest_micro_batch"), ("sequence_length", "largest_sequence_length")):
        assert plan(**{key: found[largest]}).fits
        assert not plan(**{key: round(1.5 * found[largest])}).fits


def test_a_shorter_transcript_is_not_taken_to_shrink_the_audio(tmp_path):
    config = {"model_type": "whisper", "encoder_layers": 4, "decoder_layers": 1, "vocab_size": 100}
    config |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    plan = tracekit.plan(saved(tmp_path, config), capacity=4 * GIB, micro_batch=32)
    assert plan.fits is False
    assert plan.to_dict()["largest_sequence_length"] == 0
    assert plan.analysis.whatif(sequence_length=32).fits is not True


def test_an_image_model_has_no_length(tmp_path):
    config = {"model_type": "vit", "num_hidden_layers": 1}
    plan = tracekit.plan(saved(tmp_path, config), gpu="L4", sequence_length=512)
    assert plan.to_dict()["largest_sequence_length"] is None
    with pytest.raises(tracekit.TracekitError, match="has no length"):
        plan.analysis.whatif(sequence_length="0.5x")


def test_each_fix_for_a_job_that_is_too_large_fits_when_it_is_planned(tmp_path):
    path, given = saved(tmp_path, WIDE), {"sequence_length": 512, "capacity": 2 * GIB}
    plan = tracekit.plan(path, **given)
    fixes = [fix["set"] for fix in plan.to_dict()["fixes"]]
    assert plan.fits is False
    assert any("lora_rank" in fix for fix in fixes)
    assert [fix for fix in fixes if not tracekit.plan(path, **given | fix).fits] == []


def test_tune_changes_what_is_learned_only_if_nothing_else_fits(tmp_path):
    analysis = tracekit.plan(saved(tmp_path, WIDE), sequence_length=512).analysis
    learning = {"optimizer", "lora_rank", "quantization"}
    assert learning.isdisjoint(analysis.tune(gpu="L4").best)
    tight = analysis.tune(capacity=2 * GIB, host_ram="4.5GiB")
    assert learning & tight.best.keys()
    assert "learns" in tight.to_dict()["notes"][0]


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({}, {"micro_batch": 4, "padding": False}),
        ({}, {"checkpointing": True}),
        ({}, {"zero_stage": 3, "world_size": 4}),
        ({}, {"lora_rank": 8}),
        ({"precision": "mixed"}, {"zero_stage": 2, "world_size": 4}),
        ({"precision": "mixed"}, {"fsdp": True, "world_size": 4}),
        ({"lora_rank": 8}, {"zero_stage": 2, "world_size": 2}),
    ],
)
def test_a_change_to_a_plan_gives_what_planning_it_gives(tmp_path, settings, change):
    changed = plan_llama(tmp_path, **settings).analysis.whatif(**change)
    assert changed.peak_bytes == pytest.approx(plan_llama(tmp_path, **settings, **change).peak_bytes, rel=0.03)


def test_no_fit_is_promised_on_a_card_without_the_flash_attention_that_was_planned(tmp_path):
    analysis = plan_llama(tmp_path, gpu="A100-80GB").analysis
    assert analysis.whatif(gpu="L4").fits
    assert analysis.whatif(gpu="T4").fits is None


def test_a_config_gives_what_the_same_settings_give(tmp_path):
    config = zero(2, offload_optimizer={"device": "cpu"}) | {"train_micro_batch_size_per_gpu": 3}
    settings = {"zero_stage": 2, "offload_optimizer": "cpu", "micro_batch": 3}
    assert plan_llama(tmp_path, config).peak_bytes == plan_llama(tmp_path, **settings).peak_bytes


@pytest.mark.parametrize(("steps", "expected"), [(8, "micro-batch 4 in 8 passes"), (1, "micro-batch 32,")])
def test_the_micro_batch_follows_from_the_global_one(tmp_path, steps, expected):
    config = zero(2) | {"train_batch_size": 64, "gradient_accumulation_steps": 4}
    assert expected in str(plan_llama(tmp_path, config, world_size=2, gradient_accumulation_steps=steps))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (zero(3, zero_quantized_gradients=True), "zero_quantized_gradients"),
        (zero(2, a_key_of_a_later_release=True), "a_key_of_a_later_release"),
        (zero(2) | {"optimizer": {"type": "Lamb"}}, "optimizer.type"),
        (zero(3, stage3_param_persistence_threshold=1e10), "stay gathered"),
        (zero(1) | {"data_types": {"grad_accum_dtype": "fp32"}}, "32-bit gradients"),
    ],
)
def test_a_key_without_a_model_rules_a_fit_out_after_any_change(tmp_path, config, words):
    plan = plan_llama(tmp_path, config, gpu="H100", world_size=2)
    assert words in notes_of(plan)
    assert plan.fits is None
    assert plan.analysis.whatif(lora_rank=8).fits is None


def test_the_keys_of_usual_configs_leave_a_fit_standing(tmp_path):
    config = zero(3, stage3_param_persistence_threshold="auto", stage3_gather_16bit_weights_on_model_save=True)
    config |= {"fp16": {"enabled": False, "loss_scale_window": 1000}, "gradient_clipping": 1.0, "steps_per_print": 9}
    config |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-8}}, "amp": {"enabled": False}}
    assert plan_llama(tmp_path, config, gpu="H100", world_size=2).fits


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "nonesuch"}, "no architecture called nonesuch"),
        (LLAMA | {"architectures": ["pipeline"]}, "no model class called pipeline"),
        (LLAMA | {"num_attention_heads": 7}, "the dry run stopped"),
        ({"model_type": "gpt2", "n_layer": 1, "n_positions": 128}, "in a table of 128"),
    ],
)
def test_a_model_that_cannot_run_is_refused(tmp_path, cli, config, words):
    result = cli("plan", saved(tmp_path, config), "--set", "sequence_length=256")
    assert result.exit_code == 2
    assert words in " ".join(result.stderr.split())


@pytest.mark.parametrize("model_type", ["custom", "llama"])
def test_remote_code_never_runs(tmp_path, cli, model_type):
    (tmp_path / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    mapped = {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Custom"}
    saved(tmp_path, LLAMA | {"model_type": model_type, "architectures": ["Custom"], "auto_map": mapped})
    assert "needs remote code" in " ".join(cli("plan", tmp_path).stderr.split())
    assert not (tmp_path / "ran").exists()


def test_a_saved_plan_has_its_peak_and_no_secret(tmp_path):
    model = LLAMA | {"_name_or_path": "/home/someone/llama", "api_keys": ["first"], "credentials": {"value": "second"}}
    deepspeed = saved(tmp_path, zero(2) | {"comet": {"api_key": "third"}}, "ds_config.json")
    plan = tracekit.plan(saved(tmp_path, model), deepspeed, sequence_length=256)
    text = plan.save(tmp_path / "planned").read_text()
    assert [word for word in ("someone", '"first"', '"second"', '"third"') if word in text] == []
    assert tracekit.analyze(tmp_path / "planned").whatif().peak_bytes == plan.peak_bytes


def test_a_plan_is_not_saved_among_a_runs_captures(tmp_path, cli):
    snapshot = tmp_path / "rank0.snapshot.pickle.gz"
    snapshot.write_bytes((FIXTURES / "mlp-plain" / snapshot.name).read_bytes())
    assert "holds a capture already" in cli("plan", saved(tmp_path, LLAMA), "-o", tmp_path).stderr
    assert not (tmp_path / "plan.json").exists()


def test_a_real_run_differs_little_from_its_plan(tmp_path, cli):
    tracekit.plan(saved(tmp_path, RUNS["lora"]["config"]), **RUNS["lora"]["set"]).save(tmp_path / "planned")
    result = cli("diff", tmp_path / "planned", FIXTURES / "llama-lora", "--fail-on", "peak=3%")
    assert result.exit_code == 0
    assert "simulated" in result.stdout
