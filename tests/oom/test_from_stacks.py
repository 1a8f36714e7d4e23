"""Each culprit in a tiny job of plain PyTorch, and the jobs that look like it and are innocent."""

import pytest

from tests.builders import GIB, MIB, STEP, first_device, stack
from tests.oom.jobs import LAYERS, LINEAR, WEIGHT, Job, in_model, main, trained_job

TRAINING_ADVICE = ("checkpointing", "accumulate", "offload", "ZeRO")
EVALUATING = in_model(1, LINEAR, called_at=80)


def test_results_kept_in_evaluation(tmp_path):
    job = trained_job()
    job.evaluate(8, keeps=GIB)
    failure = job.fail(tmp_path, main(81))
    assert failure.blame == ("evaluation", "kept_outputs")
    assert "train.py:81" in failure.first_fix
    assert not any(advice in failure.finding["fix"].split("Won't help")[0] for advice in TRAINING_ADVICE)


def test_an_evaluation_that_keeps_nothing_has_no_culprit_and_no_training_advice(tmp_path):
    job = trained_job()
    job.evaluate(8)
    job.forward(called_at=90, size=4 * GIB, saves=False)
    failure = job.fail(tmp_path, in_model(1, LINEAR, called_at=90), 4 * GIB)
    assert failure.blame == ("evaluation", None)
    assert "fewer samples" in failure.first_fix


def test_evaluation_with_autograd_on(tmp_path):
    job = trained_job()
    for _ in range(3):
        job.forward(called_at=80, size=100 * MIB)
    failure = job.fail(tmp_path, EVALUATING, 100 * MIB)
    assert failure.blame == ("evaluation", "unused_graph")
    assert failure.first_fix.startswith("if no gradient has to pass through the call at train.py:80")
    assert failure.finding["title"].endswith("(a guess)")
    assert "`tracekit record` would name the holder" in failure.finding["evidence"]
    assert failure.oom["fixes"][0]["fits"] is None


def test_a_cache_is_known_by_its_growth_without_any_name(tmp_path):
    job, cache = Job(), {}
    job.build()
    frames = in_model(9, called_at=90)
    for tokens in range(100, 108):
        job.free(job.alloc(MIB, main(89)), main(89))
        for layer in range(LAYERS):
            job.free(job.alloc(MIB, in_model(1, LINEAR, called_at=90)), frames)
            older, cache[layer] = cache.get(layer), job.alloc(tokens * 10 * MIB, frames)
            if older:
                job.free(older, frames)
    failure = job.fail(tmp_path, frames, 1080 * MIB)
    assert (*failure.blame, failure.oom["cause"]) == ("generation", "kv_cache", "kv_cache")
    assert failure.oom["by_category"]["kv_cache"] == LAYERS * 1070 * MIB
    assert failure.oom["fixes"][0]["fits"] is not True  # Nothing says how long the text will get.


def test_the_scratch_of_a_multi_tensor_step(tmp_path):
    job = Job()
    job.build()
    gradients = job.backward(job.forward())
    for block in 2 * gradients:
        job.alloc(job.live[block][0], stack("~/torch/optim/adam.py:_init_group") + STEP)
    stepping = stack("~/torch/optim/adam.py:_multi_tensor_adam") + STEP
    for _ in range(LAYERS - 1):
        job.alloc(WEIGHT, stepping)
    failure = job.fail(tmp_path, stepping, WEIGHT)
    assert failure.blame == ("training", "optimizer_scratch")
    assert "fused=True" in failure.first_fix


def test_a_twin_that_gets_no_gradients_is_frozen(tmp_path):
    job = Job()
    job.build(line=10)
    job.build(line=11)
    job.train()
    job.forward()
    failure = job.fail(tmp_path, in_model(1, LINEAR), 10 * MIB)
    assert failure.blame == ("training", "frozen_model")
    assert [(model["role"], model["site"]) for model in failure.device["models"]] == [
        ("trained", "train.py:10"),
        ("frozen", "train.py:11"),
    ]


def test_two_models_that_train_in_turn_are_both_trained(tmp_path):
    job = Job()
    job.build(line=10)
    job.build(line=11, size=2 * WEIGHT)
    for step in range(2):
        for size in (WEIGHT, 2 * WEIGHT):
            job.update(job.backward(job.forward(), size), makes_state=step == 0)
    job.forward()
    failure = job.fail(tmp_path, in_model(1, LINEAR), 10 * MIB)
    assert failure.oom["culprit"] is None
    assert [model["role"] for model in failure.device["models"]] == ["trained", "trained"]


def test_the_model_of_an_earlier_trial(tmp_path):
    job = Job()
    for _ in range(3):
        job.build()
        job.train()
    job.build()
    job.forward()
    failure = job.fail(tmp_path, in_model(1, LINEAR), 10 * MIB)
    assert failure.oom["culprit"] == "stale_model"
    one_model = sum(WEIGHT + index * 1024 for index in range(LAYERS))
    assert failure.oom["fixes"][0]["saves_bytes"] == 3 * 3 * one_model  # Each trial left weights and two moments.


def test_a_checkpoint_that_stays_on_the_gpu(tmp_path):
    job = Job()
    job.build()
    for index in range(LAYERS):
        job.alloc(WEIGHT + index * 1024, main(20, "~/torch/serialization.py:load"))
    job.train()
    job.forward()
    failure = job.fail(tmp_path, in_model(1, LINEAR), 10 * MIB)
    assert failure.blame == ("training", "checkpoint_copy")
    assert 'at train.py:20: torch.load(..., map_location="cpu")' in failure.first_fix


def test_a_save_straight_after_backward_is_no_part_of_it(tmp_path):
    """A fused optimizer asks for nothing, so no request lies between the two."""
    job = trained_job()
    job.backward(job.forward())
    saving = main(
        70,
        "~/torch/distributed/_state_dict_utils.py:_gather_state_dict",
        "~/torch/distributed/checkpoint/state_dict.py:get_model_state_dict",
    )
    for _ in range(10):
        job.alloc(GIB, saving)
    failure = job.fail(tmp_path, saving)
    assert failure.blame == ("checkpoint_save", "whole_model_gathered")
    assert failure.oom["by_category"]["parameter_gathered"] == 10 * GIB
    assert "cpu_offload=True" in failure.first_fix


def test_a_pool_for_each_graph(tmp_path):
    job = Job()
    job.build()
    for pool in range(1, 6):
        job.alloc(512, in_model(1), at=job.reserve(2 * GIB, pool=(pool, 0)))
    failure = job.fail(tmp_path, in_model(1))
    assert (failure.oom["cause"], failure.oom["culprit"]) == ("private_pools", "graph_pools")
    assert "graph_pool_handle" in failure.first_fix


def test_the_weights_alone(tmp_path):
    job = Job()
    job.build(size=5 * GIB)
    failure = job.fail(tmp_path, main(10, "~/torch/nn/modules/module.py:_apply"), 5 * GIB)
    assert failure.blame == ("setup", "weights")
    assert "16 bits" in failure.first_fix


def test_logits(tmp_path):
    job = trained_job()
    job.forward()
    job.alloc(4 * GIB, in_model(20, LINEAR))
    failure = job.fail(tmp_path, main(61, "~/torch/nn/functional.py:cross_entropy"), 4 * GIB)
    assert failure.blame == ("training", "logits")


def layers_with_large_blocks(job, size, others):
    """One line makes three large blocks in each layer, and keeps the last."""
    for _ in range(LAYERS):
        for line in range(others):
            job.alloc(MIB, in_model(line, LINEAR))
        scratch = [job.alloc(size, in_model(30)) for _ in range(2)]
        job.alloc(size, in_model(30))
        for block in scratch:
            job.free(block, in_model(30))
    return in_model(30)


@pytest.mark.slow
@pytest.mark.parametrize("size", [GIB, 2 * WEIGHT])
def test_scores_are_known_without_a_name_even_with_twice_a_weights_size(tmp_path, size):
    job = Job()
    for _ in range(LAYERS):
        job.alloc(WEIGHT, main(10, "~/torch/nn/modules/module.py:_apply"))
    failure = job.fail(tmp_path, layers_with_large_blocks(job, size, others=8), size)
    assert failure.oom["culprit"] == "attention_scores"
    assert failure.oom["inferred"]


def test_a_widened_weight_for_each_product_is_no_attention(tmp_path):
    job = Job()
    for _ in range(2 * LAYERS):
        job.alloc(WEIGHT, main(10, "~/torch/nn/modules/module.py:_apply"))
    failure = job.fail(tmp_path, layers_with_large_blocks(job, 2 * WEIGHT, others=2), 2 * WEIGHT)
    assert failure.oom["culprit"] is None
    assert "attention" not in failure.first_fix


def test_a_data_set_on_the_gpu_is_no_batch(tmp_path):
    job = Job()
    job.alloc(10 * GIB, main(5))
    job.build()
    job.forward()
    failure = job.fail(tmp_path, in_model(1, LINEAR), 10 * MIB)
    assert failure.oom["by_category"]["user"] == 10 * GIB
    assert failure.oom["cause"] == "undetermined"
    assert failure.first_fix == "look at what is kept from train.py:5"
    assert "tracekit record" in failure.finding["fix"]


def test_a_cause_that_no_rule_knows_shows_the_holder_and_promises_nothing(tmp_path):
    job, solver = Job(), main(7, "~/solver/krylov.py:expand")
    for _ in range(20):
        job.alloc(GIB, solver)
        job.free(job.alloc(MIB, main(8)), main(8))
    failure = job.fail(tmp_path, solver)
    assert (failure.oom["cause"], failure.oom["culprit"]) == ("undetermined", None)
    assert "not proven" in failure.finding["title"]
    assert "train.py:7 holds 20.00 GiB in 20 blocks" in str(failure.finding["evidence"])
    assert "keeps adding" in str(failure.finding["evidence"])
    assert {fix["fits"] for fix in failure.oom["fixes"]} == {None}


def test_a_sequentials_graph_is_a_graph_though_it_comes_from_one_line(tmp_path):
    job = Job()
    job.build()
    for _ in range(4):
        job.free(job.alloc(MIB, main(79)), main(79))
        for _ in range(12):
            job.alloc(100 * MIB, EVALUATING)
    assert job.fail(tmp_path, EVALUATING, 100 * MIB).oom["culprit"] == "unused_graph"


def test_many_kept_outputs_and_one_passs_scratch_do_not_add_up_to_a_graph(tmp_path):
    job = Job()
    job.build()
    for _ in range(30):
        job.forward(called_at=80, size=100 * MIB, saves=False)
    job.free(job.alloc(MIB, main(79)), main(79))
    for line in range(1, 6):
        job.alloc(100 * MIB, in_model(line, LINEAR, called_at=80))
    assert job.fail(tmp_path, EVALUATING, 100 * MIB).oom["culprit"] == "kept_outputs"


def test_a_copy_of_the_weights_after_each_step(tmp_path):
    job = trained_job()
    for _ in range(6):
        for index in range(LAYERS):
            job.alloc(WEIGHT + index * 1024, main(70))
        job.update(job.backward(job.forward()))
    job.forward()
    assert "keeping the results from train.py:70" in job.fail(tmp_path, in_model(1, LINEAR), MIB).first_fix


def test_idle_cache_does_not_save_a_first_forward_pass_that_has_far_to_go(tmp_path):
    job = Job()
    job.build()
    job.forward(size=400 * MIB)
    for _ in range(4):
        job.alloc(512, in_model(1), at=job.reserve(700 * MIB))
    assert job.fail(tmp_path, in_model(1, LINEAR)).oom["cause"] == "activations"


@pytest.mark.parametrize(("afterwards", "survived"), [(512, False), (GIB, True)])
def test_a_handler_that_only_looks_at_a_tensor_has_not_survived(tmp_path, afterwards, survived):
    job = trained_job()
    job.forward()
    job.oom(GIB, in_model(1, LINEAR))
    job.alloc(afterwards, in_model(2))
    assert first_device(job.analyze(tmp_path))["oom"]["survived"] == survived
