"""Dry runs of a job's model, for the changes that no rewriting of its recorded blocks can show, such as LoRA."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.evidence.job import JobFacts
from tracekit.evidence.model import Model
from tracekit.evidence.plan import Plan
from tracekit.gpus import has_flash_attention
from tracekit.inputs.model import INSTALL_THE_EXTRA
from tracekit.memory.labelled import Memory, build_memory
from tracekit.memory.model_state import stated_scenario, with_sizes
from tracekit.parsers.plan import DEVICE, capture_of
from tracekit.scenario import Scenario
from tracekit.settings import BF16, MIXED, Affects, keys_that_affect
from tracekit.vocabulary.frameworks import DEEPSPEED
from tracekit.whatif.blocks import BlockHistory
from tracekit.whatif.recorded_blocks import block_history
from tracekit.whatif.rewrite import Rewriter
from tracekit.whatif.state.optimizer import OptimizerMemory

_LIBRARIES = ("torch", "transformers", "peft")
_MODEL_KEYS = sorted(keys_that_affect(Affects.MODEL))
# What these two take away cannot be put back from a capture that lacks it.
_ONE_WAY_KEYS = ("fused_loss", "fsdp")
# Fixes offer this rank. Adapters whose own the input does not show are run at it, and the measured peak corrects that.
USUAL_RANK = 16


def key_that_needs_a_dry_run(now: Scenario, after: Scenario) -> str | None:
    changed = (key for key in _MODEL_KEYS if after.value(key) != now.value(key))
    turned_off = (key for key in _ONE_WAY_KEYS if now.value(key) and not after.value(key))
    if key := next(chain(changed, turned_off), None):
        return key
    if after.fsdp and not now.fsdp and not now.layer_bytes and not now.is_simulated:  # Its units are unknown.
        return "fsdp"
    if now.is_simulated and (moves_adapters(now, after) or _casts_weights(now) != _casts_weights(after)):
        return "zero_stage" if after.fsdp == now.fsdp else "fsdp"
    return None


def _casts_weights(job: Scenario) -> bool:
    """Tells whether DeepSpeed or FSDP gives the passes 16-bit weights, where without it they would have 32-bit ones."""
    has_wide_weights = job.precision == MIXED or (job.precision == BF16 and bool(job.lora_rank))
    return has_wide_weights and (job.framework == DEEPSPEED or job.fsdp)


def moves_adapters(now: Scenario, after: Scenario) -> bool:
    """Tells whether a job with adapters enters or leaves ZeRO-3, under which its frozen layers save their inputs."""
    return after.lora_rank != 0 and (now.zero_stage == 3) != (after.zero_stage == 3)


@dataclass(frozen=True, eq=False)
class DryStep:
    """A dry run, taken through the stages that any capture goes through. It is one process with AdamW."""

    plan: Plan
    memory: Memory
    rewriter: Rewriter

    def blocks_of(self, job: Scenario, optimizer: OptimizerMemory, flattens: bool) -> BlockHistory:
        """Returns the blocks of a job that has this model, at `batch_factor` times the batch that was run."""
        ran = self.rewriter.job
        return self.rewriter.rewritten(ran, replace(job, length_factor=1), optimizer, flattens)


def simulate(model: Model, job: Scenario, gpu: str | None, subject: str) -> DryStep:
    """Runs the model with the job's settings. A missing extra is reported as being about `subject`."""
    if missing := [library for library in _LIBRARIES if find_spec(library) is None]:
        raise TracekitError(subject, f"this takes a dry run, and {missing[0]} is not installed", INSTALL_THE_EXTRA)
    try:
        from tracekit.dry_run.step import dry_run
    except Exception as error:  # Releases that do not go together raise all kinds.
        raise TracekitError(subject, f"a dry run cannot start ({error})", INSTALL_THE_EXTRA) from error

    plan = dry_run(model, job, has_flash_attention(gpu))
    memory = build_memory(capture_of(Path(model.name), plan), None, DEVICE, JobFacts(), ())
    history = block_history(memory, memory.lifetimes.peak(), None)
    return DryStep(plan, memory, Rewriter(history, stated_scenario(memory.facts, None)))


@dataclass(frozen=True, eq=False)
class DryRuns:
    """The dry runs for one job. Each is at its present micro-batch, and is kept for other batches and placements."""

    model: Model | None
    now: Scenario
    gpu: str | None
    _steps: dict[tuple[object, ...], DryStep] = field(default_factory=dict)

    def sized(self, job: Scenario) -> Scenario:
        """Returns the job with the sizes that its settings give the model."""
        return with_sizes(job, self.of(job).plan.job.sizes)

    def of(self, job: Scenario) -> DryStep:
        now, key = self.now, key_that_needs_a_dry_run(self.now, job) or "plan"
        if self.model is None:
            cause = "this takes a dry run of the model, which needs its transformers config and the plan extra"
            remedy = "Put the config.json beside the capture, or use tracekit record"
            raise TracekitError(key, cause, "Plan the job again with this setting" if now.is_simulated else remedy)
        if now.micro_batch is None or (now.sequence_length is None and now.vocabulary_bytes and not now.is_simulated):
            cause = "this takes a dry run of the model, and the input does not show the micro-batch and its length"
            raise TracekitError(key, cause, "Give the model's config.json and those settings to tracekit plan")
        wanted = replace(
            job,
            micro_batch=now.micro_batch,
            sequence_length=now.sequence_length and round(now.sequence_length * job.length_factor),
            lora_rank=USUAL_RANK if job.lora_rank is None else job.lora_rank,
            gradient_accumulation_steps=1,
        )
        keys = (*_MODEL_KEYS, "sequence_length", "checkpointing", "fsdp")
        identity = (*map(wanted.value, keys), wanted.framework == DEEPSPEED, wanted.zero_stage == 3)
        if identity not in self._steps:
            self._steps[identity] = simulate(self.model, wanted, self.gpu, key)
        return self._steps[identity]
