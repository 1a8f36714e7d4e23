"""Puts a fix into words for one job, with the names that its framework, launcher and GPU vendor use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tracekit.evidence.job import JobFacts
from tracekit.fix_catalogue.fix import Fix, FixKind
from tracekit.frameworks import registry
from tracekit.frameworks.framework import Framework
from tracekit.prose import can_fill, fill
from tracekit.settings import Value
from tracekit.vocabulary.edits import Edit, Place, Wording, Words, script
from tracekit.vocabulary.frameworks import DEEPSPEED

PRESENT = "PRESENT"  # In an edit, this stands for a value that the input does not show.

_WHERE_IT_IS_MADE = "the line that stores them was not found; they are made at {made_at}"
_IN_ITS_PLACE = "in place of that line"
# An edit may have one of these names in place of a number that only the user knows.
_PLACEHOLDERS = {PRESENT: "the value that it has now", "CORES_OF_A_RANK": "a machine's cores divided by its ranks"}
_ON_EVERY_MACHINE = "set it on every machine (under DeepSpeed's pdsh launcher, in .deepspeed_env)"
_NO_RESUMING = "DeepSpeed will not load earlier checkpoints as they are"
# torch reads the first of its allocator's variables that is set, in this order.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class WordedFix(NamedTuple):
    claim: str
    edits: list[Edit]
    caveats: list[str]
    gain: str | None
    cost: str | None


def word(fix: Fix, facts: JobFacts) -> WordedFix:
    """Returns a fix's words for this job. Its claim has a qualifier for each precondition that the facts leave open."""
    framework, details = framework_that_spells(fix.kind, facts), job_details(facts) | dict(fix.details)
    general = _as_wording(fix.kind.words)
    wording = _as_wording(framework.spellings[fix.kind.identity]) if framework else general

    def filled(template: str) -> str:
        return fill(_renamed(template, framework, facts), details) if can_fill(template, details) else ""

    claim = fill(_renamed(wording.claim, framework, facts) or general.claim, details)
    if fix.kind.only_if:
        claim = f"{claim}, as the first run does" if fix.is_known_to_fit else f"if {fix.kind.only_if}, {claim}"
    edits = [
        replace(edit, code=filled(edit.code), detail=filled(edit.detail))
        for edit in wording.edits
        if can_fill(edit.code, details) and can_fill(edit.detail, details)
    ]
    if fix.split_line:
        before, after = fix.split_line
        edits = [script(before + edit.code + after, _IN_ITS_PLACE) if edit.is_ending else edit for edit in edits]
    caveats = list(filter(None, [filled(_WHERE_IT_IS_MADE), filled(wording.caveat)]))
    for condition in fix.kind.preconditions:
        needs = condition.also_needs(facts) if condition.also_needs else []
        edits += [need for need in needs if isinstance(need, Edit)]
        caveats += [need for need in needs if isinstance(need, str)]
        if condition.is_met(facts) is None:
            claim = condition.if_unknown.format(claim)
    for name, meaning in _PLACEHOLDERS.items():
        if any(name in edit.code for edit in edits):
            caveats.append(f"{name} stands for {meaning}")
    if facts.spans_machines and any(edit.place is Place.ENVIRONMENT for edit in edits):
        caveats.append(_ON_EVERY_MACHINE)
    if fix.kind.breaks_resuming and facts.strategy == DEEPSPEED:
        caveats.append(_NO_RESUMING)
    return WordedFix(claim, edits, caveats, filled(fix.kind.gain) or None, filled(fix.kind.cost) or None)


def _as_wording(words: Words) -> Wording:
    return Wording(words) if isinstance(words, str) else words


def _renamed(text: str, framework: Framework | None, facts: JobFacts) -> str:
    """Returns a framework's words with the names that the job's release of it has."""
    for renaming in framework.renamings if framework else ():
        if (facts.release_of(renaming.library) or ()) >= renaming.since:
            text = text.replace(renaming.old, renaming.new)
    return text


def framework_that_spells(kind: FixKind, facts: JobFacts) -> Framework | None:
    """Returns the outermost of the job's frameworks that has words of its own for a fix."""
    used = (framework for framework in reversed(registry.FRAMEWORKS) if framework.name in facts.frameworks)
    return next((framework for framework in used if kind.identity in framework.spellings), None)


class _Vendor(NamedTuple):
    """The names of a vendor's tools and variables. Where one is None, the part of a fix that uses it is left out."""

    monitor: str
    visible_devices: str | None = None
    cuda: str | None = None  # This is "cuda" where torch.cuda drives the device.
    blocking_launches: str | None = None
    collectives_log: str | None = None
    link_query: str | None = None
    topology_query: str | None = None


_VENDORS = {
    "cuda": _Vendor(
        "nvidia-smi",
        "CUDA_VISIBLE_DEVICES",
        "cuda",
        blocking_launches="CUDA_LAUNCH_BLOCKING=1",
        collectives_log="NCCL_DEBUG=INFO",
        link_query="nvidia-smi -q",
        topology_query="nvidia-smi topo -m",
    ),
    "hip": _Vendor("rocm-smi", "HIP_VISIBLE_DEVICES", "cuda", "AMD_SERIALIZE_KERNEL=3", "NCCL_DEBUG=INFO"),
    "xpu": _Vendor("xpu-smi", "ZE_AFFINITY_MASK"),
    "npu": _Vendor("npu-smi", "ASCEND_RT_VISIBLE_DEVICES"),
}
_ANY_OTHER_VENDOR = _Vendor("the device's monitor")


def job_details(facts: JobFacts) -> dict[str, str | None]:
    """Returns the details that any fix's words may use. One that does not apply to the job is None."""
    return {
        "expandable_setting": allocator_assignment(facts, {"expandable_segments": True}),
        "other_variable": _ALLOCATOR_VARIABLES[-1] if facts.allocator_value is None else None,
        "batch_size": None if facts.micro_batch == 1 else "the batch size",
        "length": _only_length(facts),
        "binding": _core_binding_command(facts),
        "own_optimizer": None if _config_builds_the_optimizer(facts) else "the script's own optimizer",
        **_VENDORS.get(facts.accelerator or "cuda", _ANY_OTHER_VENDOR)._asdict(),
    }


def _only_length(facts: JobFacts) -> int | None:
    lengths = facts.given.lengths
    return lengths[0] if len(lengths) == 1 else None


def allocator_assignment(facts: JobFacts, options: Mapping[str, Value]) -> str:
    """Returns the assignment that gives the allocator these options, and keeps its others. None drops an option.

    It uses the variable that the job set, because torch reads only one of them.
    """
    present = (option.strip() for option in (facts.allocator_value or "").split(","))
    kept = [option for option in present if option and option.partition(":")[0].strip() not in options]
    changed = [f"{name}:{value}" for name, value in options.items() if value is not None]
    return f"{facts.allocator_variable or _ALLOCATOR_VARIABLES[0]}={','.join([*kept, *changed])}"


def _core_binding_command(facts: JobFacts) -> str | None:
    """Returns the command that binds each rank to its cores, where the job can use it.

    Only DeepSpeed's own launcher has the flag, and it does not pass it on to other machines.
    """
    if facts.launcher not in (None, "deepspeed") or facts.spans_machines:
        return None
    return "deepspeed --bind_cores_to_rank"


def _config_builds_the_optimizer(facts: JobFacts) -> bool:
    return facts.config is not None and "optimizer.type" in facts.config.given
