"""Adapters such as LoRA, from Hugging Face's peft or from other code. Most of the weights are then frozen."""

from __future__ import annotations

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.vocabulary.edits import script, worded
from tracekit.vocabulary.frameworks import PEFT

FRAMEWORK = Framework(
    name=PEFT,
    # Other libraries keep their layers in a lora.py. The name of a folder or of a script proves nothing.
    signature=Signature(file=r"(^|/)(peft/|loralib/|lora\.py$)"),
    patterns=Patterns(library_files="^peft/", around_model_files="peft/", weight_loader_files="peft/"),
    spellings={
        "share-the-base": worded(
            "if the frozen model is the trained one's base, drop it, and run the trained one with its adapters off",
            script("with model.disable_adapter():", "around those passes"),
        ),
        "quantise-frozen": "quantise the frozen weights: from_pretrained takes a quantization_config",
    },
)
