"""TRL's trainers, which keep reference and reward models beside the trained one, and may generate in each step."""

from tracekit.frameworks.framework import Framework, ImpliedFact, Patterns, Signature
from tracekit.vocabulary.edits import made_by, script, worded
from tracekit.vocabulary.frameworks import TRL

FRAMEWORK = Framework(
    name=TRL,
    signature=Signature(file=r"(^|/)trl/"),
    implied_facts=(
        ImpliedFact("has_other_models", True, Signature(r"(^|/)trl/.*/(?!sft|reward|base)\w+_trainer\.py")),
    ),
    patterns=Patterns(
        library_files="^trl/",
        around_model_files="trl/",
        building_calls=r"trl/.*:create_(reference_model|model_from_path)$",
        loss_calls=r"trl/.*:(selective_log_softmax|entropy_from_logits)$",
        gathering_calls=r"trl/.*:_?unwrap_model_for_generation$",
    ),
    spellings={
        "drop-reference-model": made_by(
            script(
                "precompute_ref_log_probs=True",
                "in the arguments of DPO or KTO, with no ref_model if that is a copy of the model",
            ),
            caveat="under GRPO, set beta=0 if you can do without the KL penalty",
        ),
        "share-the-base": worded(
            "train adapters and pass no ref_model: the base is then the reference",
            script("peft_config=LoraConfig()", "in the trainer"),
        ),
        "fewer-prompts": (
            "generate for fewer prompts at once: halve generation_batch_size, or else per_device_train_batch_size"
        ),
        # From 1.21 its trainers compute the loss in chunks by themselves, and Liger's is not used.
        "chunk-loss": "compute the loss in chunks, as TRL does by itself from 1.21, or lower max_length",
        "fused-loss": "compute the loss in chunks, as TRL does by itself from 1.21",
        "shorter-generations": "lower max_completion_length, or shorten the prompts",
    },
)
