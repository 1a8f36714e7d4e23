"""Hugging Face's diffusers. Its pipelines run their models with no backward pass."""

from tracekit.frameworks.framework import Framework, Patterns, Signature
from tracekit.frameworks.predicates import LASTS
from tracekit.frameworks.rule import CategoryRule
from tracekit.vocabulary import categories
from tracekit.vocabulary.edits import made_by, script, worded
from tracekit.vocabulary.labels import Role

FRAMEWORK = Framework(
    name="diffusers",
    signature=Signature(file=r"(^|/)diffusers/"),
    patterns=Patterns(
        # People often run it from a checkout, whose examples are their own code.
        library_files=r"^diffusers/|/diffusers/(models/|pipelines/|schedulers/|training_utils\.py)",
        weight_loader_files=r"diffusers/models/model(ing|_loading)_utils",
        evaluation_calls=r"diffusers/pipelines/.*:__call__$",
    ),
    rules=(
        CategoryRule(
            "diffusers.average",
            categories.USER,
            "EMAModel's running average of the weights.",
            lambda evidence: evidence.within(r"diffusers/training_utils\.py", "__init__|to") & LASTS,
            role=Role.AVERAGED_WEIGHT,
        ),
    ),
    spellings={
        "checkpointing": made_by(script("model.enable_gradient_checkpointing()", "once the model is built")),
        "smaller-evaluation-batch": worded(
            "make fewer or smaller images at once, or decode them in pieces",
            script("vae.enable_slicing()"),
            script("vae.enable_tiling()"),
        ),
        "fuse-library-attention": (
            "leave each model the fused attention that it comes with: drop any call of enable_attention_slicing, "
            "set_default_attn_processor or set_attn_processor"
        ),
        "load-in-16-bits": worded(
            "load the weights in 16 bits", script("from_pretrained(..., torch_dtype=torch.bfloat16)", "<at {line}>")
        ),
        "quantise-or-spread": worded(
            "if it only generates, keep each model on the host until it runs",
            script("pipeline.enable_model_cpu_offload()", "in place of moving it to the GPU"),
        ),
    },
)
