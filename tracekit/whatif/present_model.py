"""Works out how the job's model was set up: its precision, attention, adapters and optimizer."""

from __future__ import annotations

import re
from dataclasses import replace

import polars as pl

from tracekit.evidence.job import JobFacts
from tracekit.evidence.stacks import call_test
from tracekit.frameworks.predicates import has_role
from tracekit.memory.labelled import Memory
from tracekit.scenario import Scenario
from tracekit.settings import ADAFACTOR, ADAMW, BF16, EAGER, FP32, MIXED, SDPA, SGD, UNQUANTISED
from tracekit.units import FP32_BYTES
from tracekit.vocabulary.labels import Role

# bitsandbytes gives its 8-bit and 32-bit optimizers the same marks, so neither is recognised.
_OPTIMIZERS = {"(fused|(deepspeed)?cpu)?adamw?": ADAMW, "adafactor": ADAFACTOR, "sgd": SGD}
_EAGER_ATTENTION = r"transformers/.*:eager_attention_forward$"
_FUSED_ATTENTION = r"transformers/(integrations/(sdpa|flash|flex)_attention|modeling_flash_attention_utils)\.py:"


def with_model_settings(job: Scenario, facts: JobFacts, memory: Memory) -> Scenario:
    """Returns the job with what the recorder noted, or else with what its stacks and blocks show."""
    return replace(
        job,
        precision=_precision(job, facts, memory),
        attention=facts.attention or _attention(memory),
        lora_rank=facts.lora_rank or (None if facts.adapters else 0),
        quantization=facts.quantization or UNQUANTISED,
        fused_loss=bool(facts.fused_loss),
        optimizer=_optimizer(facts.optimizer),
    )


def _precision(job: Scenario, facts: JobFacts, memory: Memory) -> str | None:
    # Adapters are wider than the weights under them, which nearly always have 16 bits.
    width = facts.base_weight_bytes or (None if facts.adapters else facts.weight_bytes)
    if width is None:
        return BF16 if facts.adapters else None
    if width < FP32_BYTES or job.weight_bytes < FP32_BYTES:
        return BF16
    casts = memory.table.filter(has_role(Role.WEIGHT_CAST)).select(pl.len()).item()
    return MIXED if casts or memory.capture.half_precision else FP32


def _attention(memory: Memory) -> str | None:
    stacks = memory.capture.stacks
    if stacks.has(call_test(_EAGER_ATTENTION)):
        return EAGER
    return SDPA if stacks.has(call_test(_FUSED_ATTENTION)) else None


def _optimizer(name: str | None) -> str | None:
    plain = (name or "").replace("_", "").lower()
    return next((value for pattern, value in _OPTIMIZERS.items() if re.fullmatch(pattern, plain)), None)
