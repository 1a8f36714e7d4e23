"""Hugging Face's accelerate."""

from __future__ import annotations

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.vocabulary.edits import made_by, script
from tracekit.vocabulary.frameworks import ACCELERATE

FRAMEWORK = Framework(
    name=ACCELERATE,
    signature=Signature(file=r"(^|/)accelerate/"),
    patterns=Patterns(
        library_files="^accelerate/",
        around_model_files="accelerate/",
        weight_loader_files="accelerate/(big_modeling|utils/modeling)",
        saving_calls=r"accelerate/accelerator\.py:(save_state|save_model)$",
        loading_calls=r"accelerate/accelerator\.py:load_state$",
        loss_calls=r"accelerate/utils/operations\.py:_convert_to_fp32$",
        batch_movers="send_to_device",
    ),
    spellings={
        "set-batch": made_by(
            script("batch_size={size}", "in the DataLoader"),
            script("gradient_accumulation_steps={steps}", "in Accelerator, whose accumulate() must enclose each pass"),
        )
    },
)
