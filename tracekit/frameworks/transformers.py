"""Hugging Face's transformers: its models, and `generate`."""

from tracekit.frameworks.framework import Framework, ImpliedFact, Patterns, Renaming, Signature
from tracekit.settings import NF4
from tracekit.vocabulary.edits import made_by, script, worded
from tracekit.vocabulary.frameworks import TRANSFORMERS

FRAMEWORK = Framework(
    name=TRANSFORMERS,
    signature=Signature(file=r"(^|/)transformers/"),
    # These libraries change its models in place.
    implied_facts=(
        ImpliedFact("fused_loss", True, Signature(file=r"liger_kernel/.*fused_linear")),
        ImpliedFact("quantization", NF4, Signature(file=r"(^|/)bitsandbytes/", function=r"\w*4bit\w*")),
        ImpliedFact(
            "quantised", True, Signature(file=r"(^|/)(bitsandbytes/(nn|autograd)|auto_gptq|gptqmodel|awq|hqq)/")
        ),
    ),
    patterns=Patterns(
        library_files="^transformers/",
        around_model_files="transformers/(?!models/)",
        optimizer_files="transformers/optimization",
        weight_loader_files="transformers/(modeling_utils|core_model_loading)",
        setup_calls=":from_pretrained$",
        building_calls=":from_(pretrained|config)$",
        generation_calls=r"transformers/generation/utils\.py:generate$",
        saving_calls=r"transformers/\w+\.py:save_pretrained$",
        fused_attention_calls=r"transformers/integrations/sdpa_attention\.py:",
        loss_calls=r"transformers/(loss/loss_utils|generation/logits_process)\.py:",
        cache_calls=r"transformers/cache_utils\.py:",
    ),
    spellings={
        "checkpointing": made_by(
            script('model.gradient_checkpointing_enable({{"use_reentrant": False}})', "once the model is built"),
            caveat="it works only after model.train()",
        ),
        "no-checkpointing": made_by(script("model.gradient_checkpointing_disable()")),
        "fuse-library-attention": worded(
            "use a fused attention, and no output_attentions",
            script('attn_implementation="sdpa"', "in from_pretrained, or flash attention"),
        ),
        "load-in-16-bits": worded(
            "load the weights in 16 bits", script("from_pretrained(..., torch_dtype=torch.bfloat16)", "<at {line}>")
        ),
        "quantise-or-spread": (
            "quantise the weights (quantization_config) unless you train them, or in a job of one process spread them "
            'with device_map="auto"'
        ),
        "shorter-generations": "lower max_new_tokens, or shorten the prompts",
        "smaller-cache": worded(
            "keep the cache on the host", script('generate(..., cache_implementation="offloaded")')
        ),
        "chunk-loss": "compute the loss in chunks, or with a fused cross-entropy such as Liger Kernel's",
        "fused-loss": made_by(
            script(
                "from liger_kernel.transformers import AutoLigerKernelForCausalLM",
                "to load the model with, in place of AutoModelForCausalLM",
            )
        ),
        "fewer-logits": "keep only the logits that you use (logits_to_keep), or take them in chunks",
    },
    renamings=(
        Renaming("transformers", (4, 56), "torch_dtype", "dtype"),
        Renaming("transformers", (5, 23), "gradient_checkpointing", "activation_checkpointing"),
    ),
)
