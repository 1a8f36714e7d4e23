"""Replaces the logits and the loss's copies of them with what Liger's fused linear cross-entropy allocates.

That takes the tokens a chunk at a time, and works out the output layer's gradients while still in forward.
"""

from __future__ import annotations

from dataclasses import replace
from math import inf

import polars as pl

from tracekit.errors import TracekitError
from tracekit.frameworks.predicates import SIZE
from tracekit.scenario import Scenario
from tracekit.vocabulary import categories
from tracekit.whatif.blocks import (
    DATA,
    END,
    FIXED,
    GRADIENT,
    PART,
    SMALL_BLOCK,
    START,
    TICK,
    BlockHistory,
    MicroStep,
    new_blocks,
)
from tracekit.whatif.completion import hidden_state_bytes

# Liger Kernel 0.8 puts its loss into these models. For any other, use_liger_kernel does nothing.
PATCHED_MODELS = frozenset(
    [
        "deepseek_v2",
        "deepseek_v3",
        "deepseek_v4",
        "exaone4",
        "falcon_h1",
        "gemma",
        "gemma2",
        "gemma3",
        "gemma3_text",
        "gemma4",
        "gemma4_text",
        "glm4",
        "glm4v",
        "glm4v_moe",
        "gpt_oss",
        "hunyuan_v1_dense",
        "hunyuan_v1_moe",
        "internvl",
        "llama",
        "llama4",
        "llama4_text",
        "llava",
        "ministral",
        "mistral",
        "mixtral",
        "mllama",
        "olmo2",
        "olmo3",
        "paligemma",
        "phi3",
        "qwen2",
        "qwen2_5_vl",
        "qwen2_vl",
        "qwen3",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_moe",
        "qwen3_next",
        "qwen3_vl",
        "qwen3_vl_moe",
        "smollm3",
        "smolvlm",
    ]
)
# The logits come in 16 and 32 bits, and with or without each sample's last token, which is at most this share of them.
_WIDTH_RATIOS = (0.5, 1, 2)
_SHIFT_SHARE = 0.01
# Liger sizes a chunk's logits like the hidden states, and rounds its tokens up to a power of two.
_CHUNK_RATIO = 2


def with_fused_loss(history: BlockHistory, job: Scenario) -> BlockHistory:
    """Fuses the loss of every pass that has one. Raises TracekitError if none has a language model's."""
    losses = history.blocks.filter("loss", PART == DATA, SIZE > SMALL_BLOCK)
    if not job.vocabulary_bytes or losses.is_empty():
        cause = "the job shows no cross-entropy over a language model's logits"
        raise TracekitError("fused_loss", cause, "Leave it out, or record a whole step with Python stacks")
    for micro_step in history.passes:
        own = losses.filter(START.is_between(micro_step.start, micro_step.backward or inf, "left"))
        if own.height and micro_step.backward is not None:
            history = _fuse_pass(history, micro_step, max(own["size"]), job)
    return history


def _fuse_pass(history: BlockHistory, micro_step: MicroStep, logits_bytes: int, job: Scenario) -> BlockHistory:
    assert micro_step.backward is not None
    head_begins = micro_step.layers[-1] if micro_step.layers_ended else micro_step.start
    # The output layer's gradient is the first, unless it is frozen or tied. Then the next comes soon after.
    first_gradient = micro_step.gradients[0][0] if micro_step.gradients else micro_step.end or inf
    like_logits = [(SIZE / (ratio * logits_bytes) - 1).abs() <= _SHIFT_SHARE for ratio in _WIDTH_RATIOS]
    is_logits = (PART == DATA) & START.is_between(head_begins, first_gradient) & pl.any_horizontal(like_logits)
    logits = history.blocks.filter(is_logits)
    if logits.is_empty():  # This loss lies before the model's last layer, so it is not the head's.
        return history
    start, used = min(logits["start"]), min(max(logits["end"]), first_gradient)
    hidden = hidden_state_bytes(history.blocks.filter(START.is_between(micro_step.start, start, "left")))
    new = [
        new_blocks(DATA, [(start, used, hidden, categories.ACTIVATION)]),
        new_blocks(DATA, [(start + TICK, start + 2 * TICK, _CHUNK_RATIO * hidden, categories.TEMPORARY)]),
    ]
    if not job.frozen_bytes:
        # It is held until the recorded gradient takes over, which is made just before the logits' own is freed.
        heads = history.blocks.filter(START.is_between(micro_step.backward, used), job.largest_weight_bytes == SIZE)
        until = min(heads["start"], default=used)
        new.append(new_blocks(FIXED, [(start, until, job.largest_weight_bytes, categories.GRADIENT)]))
        history = _with_sum_in_place(history, micro_step, heads)
    return history.replacing(is_logits, new)


def _with_sum_in_place(history: BlockHistory, micro_step: MicroStep, heads: pl.DataFrame) -> BlockHistory:
    """Ends a tied output layer's gradient where its sum with the embedding's begins.

    A linear layer's gradient is a transposed view, which autograd cannot add into. Liger's is not.
    """
    summed, size = micro_step.gradients[-1] if micro_step.gradients else (0, 0)
    waits = pl.col("row").is_in(heads["row"].implode()) & (PART != GRADIENT) & (size == SIZE) & (summed < END)
    return replace(history, blocks=history.blocks.with_columns(end=pl.when(waits).then(summed).otherwise(END)))
