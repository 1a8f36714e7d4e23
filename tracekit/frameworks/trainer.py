"""The Trainer of transformers. Its arguments decide the batch, and a DeepSpeed config can only agree with them."""

from tracekit.frameworks import transformers
from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.vocabulary.edits import Edit, made_by, script, worded
from tracekit.vocabulary.frameworks import TRAINER


def _argument(code: str) -> Edit:
    return script(code, "in TrainingArguments")


FRAMEWORK = Framework(
    name=TRAINER,
    signature=Signature(file=r"(^|/)transformers/trainer\w*\.py"),
    log_marks=("TrainingArguments(", "[INFO|trainer.py"),
    patterns=Patterns(
        model_calls=":compute_loss$",
        evaluation_calls=r"transformers/trainer\w*\.py:(evaluate|predict|evaluation_loop|prediction_loop)$",
        saving_calls=r"transformers/trainer\.py:(save_model|_save_checkpoint)$",
        loading_calls=r"transformers/trainer\.py:(_load_from_checkpoint|_load_optimizer_and_scheduler)$",
        collecting_calls=r"transformers/trainer_pt_utils\.py:(nested_concat|torch_pad_and_concatenate)$",
        batch_movers="_prepare_input",
    ),
    spellings={
        "unit-for-each-layer": worded(
            "wrap each layer as its own FSDP unit",
            _argument('fsdp="full_shard auto_wrap"'),
            _argument('fsdp_config={{"transformer_layer_cls_to_wrap": "YourLayer"}}'),
        ),
        # An encoder-decoder passes a tuple, which begins with the logits.
        "reduce-collected": worded(
            "reduce each batch's logits to ids before they are collected",
            script(
                "preprocess_logits_for_metrics=lambda logits, labels: "
                "(logits[0] if isinstance(logits, tuple) else logits).argmax(-1)",
                "in Trainer",
            ),
            caveat="compute_metrics then gets ids",
        ),
        "move-collected": made_by(_argument("eval_accumulation_steps=1")),
        "smaller-evaluation-batch": "lower per_device_eval_batch_size",
        "checkpointing": made_by(
            _argument("gradient_checkpointing=True"),
            _argument('gradient_checkpointing_kwargs={{"use_reentrant": False}}'),
        ),
        "no-checkpointing": made_by(_argument("gradient_checkpointing=False")),
        "smaller-micro-batch": (
            "lower per_device_train_batch_size< from {present}>, and raise gradient_accumulation_steps to match"
        ),
        "set-batch": made_by(
            _argument("per_device_train_batch_size={size}"), _argument("gradient_accumulation_steps={steps}")
        ),
        "fused-optimizer": made_by(
            _argument('optim="adamw_torch_fused"'), caveat="give an optimizer of your own foreach=False"
        ),
        "eight-bit-optimizer": made_by(_argument('optim="adamw_bnb_8bit"'), caveat="it needs bitsandbytes installed"),
        "adafactor": made_by(_argument('optim="adafactor"')),
        "fused-loss": made_by(_argument("use_liger_kernel=True")),
        "use-deepspeed": made_by(_argument('deepspeed="ds_config.json"')),
        "use-workers": made_by(_argument("dataloader_num_workers=4")),
    },
    renamings=transformers.FRAMEWORK.renamings,
)
