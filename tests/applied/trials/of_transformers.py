"""Advice on transformers' models and its Trainer, and on peft and TRL."""

from functools import partial

import peft
import torch

from tests.applied.trials import trainers
from tests.applied.trials.harness import trial
from tests.applied.trials.hub_models import DECODERS, LANGUAGE_MODELS, llama, saved, t5, with_loss
from tests.applied.trials.jobs import (
    LENGTH,
    ROUGHLY_THE_SAME,
    SAME,
    Job,
    assert_recomputes_and_resumes,
    build,
    saved_for_backward,
    tokens,
    weights_of,
)
from tests.applied.trials.trainers import SAMPLES, arguments, dpo_trainer, grpo_trainer, plain_trainer


@trial(LANGUAGE_MODELS, "transformers: checkpointing")
def checkpointing(kind, enabling, training):
    job = Job(kind, build(kind).eval())
    enabling.run(model=job.model)
    training.run(model=job.model)
    assert_recomputes_and_resumes(job)


@trial((llama, t5), "transformers: load-in-16-bits")
def loading_in_16_bits(kind, call):
    model_class, folder = saved(kind)
    model = call.run(folder, from_pretrained=model_class.from_pretrained)
    assert model.dtype == torch.bfloat16
    Job(kind, with_loss(model).train()).assert_trains_and_resumes(ROUGHLY_THE_SAME)


@trial(DECODERS, "transformers: fuse-library-attention", "transformers: quantise-or-spread")
def loading_arguments(kind, argument):
    model_class, folder = saved(kind)
    model = model_class.from_pretrained(folder, **{"attn_implementation": "eager"} | argument.keywords())
    assert (model.config._attn_implementation == "eager") == ("attn" not in argument.text)
    Job(kind, with_loss(model).train()).assert_trains_and_resumes()


def _assert_trains_and_resumes(kind, make_arguments, within=SAME, **changes):
    reference = trainers.unchanged(plain_trainer, kind)
    return trainers.assert_trains_and_resumes(
        lambda: plain_trainer(kind, make_arguments(), **changes), reference, within
    )


@trial(LANGUAGE_MODELS, "trainer: checkpointing")
def trainers_checkpointing(kind, switch, options):
    trainer = _assert_trains_and_resumes(kind, lambda: arguments(**switch.keywords(), **options.keywords()))
    assert_recomputes_and_resumes(Job(kind, _with_the_first_weights(trainer.model, kind)))


def _with_the_first_weights(model, kind):
    model.load_state_dict(build(kind).state_dict())
    return model.train()


@trial(LANGUAGE_MODELS, "trainer: fused-optimizer")
def trainers_optimizer(kind, choosing, own_argument):
    _assert_trains_and_resumes(kind, lambda: arguments(**choosing.keywords()))
    Job(kind, **own_argument.keywords()).assert_trains_and_resumes()


@trial(LANGUAGE_MODELS, "trainer: set-batch", "trainer: no-checkpointing", "trainer: use-workers")
def trainers_arguments(kind, *lines):
    changes = {key: value for line in lines for key, value in line.keywords().items()}
    _assert_trains_and_resumes(kind, lambda: arguments(**changes))


@trial(LANGUAGE_MODELS, "transformers: no-checkpointing")
def ending_checkpointing(kind, disabling):
    job = Job(kind)
    job.model.gradient_checkpointing_enable({"use_reentrant": False})
    with_checkpointing = saved_for_backward(job)
    disabling.run(model=job.model)
    assert saved_for_backward(job) > with_checkpointing
    job.assert_trains_and_resumes()


@trial(LANGUAGE_MODELS, "trainer: adafactor")
def trainers_adafactor(kind, argument):
    """It is another optimizer than the job had, so it resumes from a checkpoint of its own."""

    def make():
        return plain_trainer(kind, arguments(**argument.keywords()))

    trainer = trainers.assert_trains_and_resumes(make, trainers.finished(make()))
    assert type(trainer.optimizer.optimizer).__name__ == "Adafactor"


@trial((llama, t5), "lora", "train-adapters")
def adding_adapters(kind, importing, wrapping):
    names = importing.run()

    def adapted():
        return with_loss(
            wrapping.run(model=kind(), **{name: names[name] for name in ("LoraConfig", "get_peft_model")})["model"]
        )

    job = Job(adapted)
    trained = [name for name, weight in job.model.named_parameters() if weight.requires_grad]
    assert {"lora_" in name for name in trained} == {True}
    job.assert_trains_and_resumes()


@trial(LANGUAGE_MODELS, "half-precision")
def trainers_precision(kind, *lines):
    """A trial on a GPU runs the line for a loop of one's own, which comes first."""
    trainer = _assert_trains_and_resumes(kind, lambda: arguments(**lines[-1].keywords()), ROUGHLY_THE_SAME)
    assert trainer.accelerator.mixed_precision == "bf16"
    type(trainer.accelerator.state)._reset_state(reset_partial_state=True)


@trial(LANGUAGE_MODELS, "trainer: reduce-collected")
def reducing_predictions(kind, argument):
    shapes = []

    def compute_metrics(found):
        shapes.append(found.predictions.shape)
        return {}

    evaluating = partial(arguments, eval_strategy="steps", eval_steps=3)
    changes = {"eval_dataset": SAMPLES, "compute_metrics": compute_metrics, **argument.keywords()}
    _assert_trains_and_resumes(kind, evaluating, **changes)
    assert set(shapes) == {(len(SAMPLES), LENGTH)}


@trial(LANGUAGE_MODELS, "trainer: move-collected")
def moving_predictions(kind, argument):
    evaluating = partial(arguments, eval_strategy="steps", eval_steps=3, **argument.keywords())
    counting = {"eval_dataset": SAMPLES, "compute_metrics": lambda found: {"count": len(found.label_ids)}}
    assert _assert_trains_and_resumes(kind, evaluating, **counting).evaluate()["eval_count"] == len(SAMPLES)


@trial((llama, t5), "peft: share-the-base")
def base_as_the_frozen_model(kind, context):
    def adapted():
        return with_loss(peft.get_peft_model(kind(), peft.LoraConfig()))

    job, ids = Job(adapted), tokens(9)
    expected = build(kind)(input_ids=ids, labels=ids).logits

    def run_the_base():
        job.optimizer.zero_grad()
        with torch.no_grad(), context.run(model=job.model):
            torch.testing.assert_close(job.model(input_ids=ids, labels=ids).logits, expected)

    job.after_step = run_the_base
    job.assert_trains_and_resumes()


@trial(DECODERS, "trl: drop-reference-model")
def without_a_reference_model(kind, precomputing, no_penalty):
    reference = trainers.unchanged(dpo_trainer, kind)
    dpo = trainers.assert_trains_and_resumes(lambda: dpo_trainer(kind, precomputing.keywords()), reference)
    # Without its penalty GRPO is another job, so that one only has to go on from the checkpoint.
    _, checkpoint, _ = trainers.finished(grpo_trainer(kind, {"beta": 0.1}))
    grpo = grpo_trainer(kind, no_penalty.keywords())
    grpo.train(resume_from_checkpoint=checkpoint)
    at_the_checkpoint = saved(kind)[0].from_pretrained(checkpoint)
    assert any(map(torch.Tensor.any, map(torch.ne, weights_of(grpo.model).values(), at_the_checkpoint.parameters())))
    assert (dpo.ref_model, grpo.ref_model) == (None, None)


@trial(DECODERS, "trl: share-the-base")
def adapters_in_place_of_a_reference_model(kind, argument):
    """Adapters are other weights than the job had, so it resumes from a checkpoint of its own."""

    def make():
        return dpo_trainer(kind, **argument.keywords(LoraConfig=peft.LoraConfig))

    assert trainers.assert_trains_and_resumes(make, trainers.finished(make())).ref_model is None
