"""The check that a job of transformers' Trainer, or of TRL's, still trains and resumes after a change."""

from functools import cache, partial
from tempfile import mkdtemp

import datasets
import tokenizers
import transformers
import trl

from tests.applied.trials.hub_models import saved
from tests.applied.trials.jobs import DEVICE, SAME, VOCABULARY, assert_moved_alike, build, tokens, weights_of

SAMPLES = [{"input_ids": ids, "labels": ids} for ids in tokens(0, 64)]
datasets.disable_progress_bars()


def arguments(of=transformers.TrainingArguments, **changes):
    """The job takes four steps, and saves a checkpoint after two."""
    usual = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 8, "learning_rate": 0.01, "bf16": False}
    usual |= {"optim": "adamw_torch", "adam_epsilon": 1e-4, "report_to": [], "disable_tqdm": True}
    usual["output_dir"] = mkdtemp(dir=".")
    return of(use_cpu=DEVICE == "cpu", **usual | changes)


def plain_trainer(kind, args=None, **changes):
    return transformers.Trainer(build(kind), args or arguments(), train_dataset=SAMPLES, **changes)


def _trl_trainer(trainer, config, columns, kind, config_changes=None, **changes):
    names = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    texts = {column: [f" w{a} w{b}" for a, b, *_ in tokens(seed, 32).tolist()] for seed, column in enumerate(columns)}
    args = arguments(config, **config_changes or {})
    data = datasets.Dataset.from_dict(texts)
    transformers.set_seed(0)
    return trainer(model=saved(kind)[1], args=args, train_dataset=data, processing_class=tokenizer, **changes)


def _reward(completions, **_):
    return [float(len(set(completion))) for completion in completions]


dpo_trainer = partial(_trl_trainer, trl.DPOTrainer, trl.DPOConfig, ("prompt", "chosen", "rejected"))
grpo_trainer = partial(
    _trl_trainer,
    partial(trl.GRPOTrainer, reward_funcs=_reward),
    partial(trl.GRPOConfig, num_generations=2, max_completion_length=4),
    ("prompt",),
)


@cache
def unchanged(make, kind):
    return finished(make(kind))


def finished(trainer):
    """Trains, and returns the weights at the start, the checkpoint's folder and the weights at the end."""
    start = weights_of(trainer.model)
    trainer.train()
    return start, f"{trainer.args.output_dir}/checkpoint-2", weights_of(trainer.model)


def assert_trains_and_resumes(make_changed, reference, within=SAME):
    """The changed job must end as the reference did, both from the start and from that job's checkpoint."""
    start, checkpoint, end = reference
    for resumed_from in (None, checkpoint):
        trainer = make_changed()
        trainer.train(resume_from_checkpoint=resumed_from)
        assert_moved_alike(start, end, weights_of(trainer.model), within)
    return trainer
