"""The shape of the JSON that `--json` prints and `to_dict()` returns. docs/json.md says what each key means.

A field's name is its key, and the fields are in the order in which they are printed. Keys are only ever added.
"""

from __future__ import annotations

import json
from typing import Any

from msgspec import Struct, to_builtins

from tracekit.formats import JSON_SCHEMA
from tracekit.parsers.stored.shape import Baseline

VERSION = JSON_SCHEMA  # Every document has this under the key `schema`.
# A setting's value, as a config or `--set` spells it. It is None where it is not set or not known.
Value = bool | int | float | str | None


def to_dict(document: Struct) -> dict[str, Any]:
    """Returns a document, or a part of one, as it reads back from JSON: plain dicts and lists, and no tuples."""
    plain: dict[str, Any] = json.loads(json.dumps(to_builtins(document)))
    return plain


# tracekit analyze


class Analysis(Struct):
    schema: int
    devices: list[Device]
    findings: list[Finding]
    notes: list[str]
    baseline: Baseline


class Device(Struct):
    rank: int | None
    device: str
    peak: Peak | None
    oom: Oom | None
    time: Time | None
    activities: dict[str, int] | None
    models: list[Model] | None
    micro_steps: int | None
    optimizer_steps: int | None
    buckets: Buckets | None
    model_state: ModelState | None
    simulated: bool
    throughput: Throughput | None
    job: dict[str, Fact]


class Throughput(Struct):
    samples_per_s: float | None
    tokens_per_s: float | None
    counts_all_ranks: bool
    tflop_per_s: float | None
    tflop_basis: str | None
    peak_share: float | None


class Fact(Struct):
    value: Value
    source: str


class Peak(Struct):
    bytes: int
    reserved_bytes: int | None
    setup_only: bool
    by_category: dict[str, int]
    inferred_by_category: dict[str, int]
    phase: str | None
    layer: str | None
    site: str | None


class Oom(Struct):
    cause: str
    during: str | None
    culprit: str | None
    inferred: bool
    form: str | None
    request_bytes: int | None
    live_bytes: int
    by_category: dict[str, int]
    inferred_by_category: dict[str, int]
    phase: str | None
    layer: str | None
    site: str | None
    holders: list[Holder]
    request_shape: list[int] | None
    request_dtype: str | None
    statement: Statement | None
    survived: bool
    account: Account
    need: Need | None
    largest_micro_batch: int | None
    fixes: list[Fix]


class Holder(Struct):
    path: str | None
    bytes: int
    count: int
    shape: list[int] | None
    dtype: str | None
    function: str | None
    holds: str | None
    reach: str | None
    viewed_bytes: int | None
    shared_bytes: int
    also: str | None
    bytes_per_pass: int | None


class Statement(Struct):
    site: str
    text: str | None


class Account(Struct):
    cached_bytes: int | None
    rounding_bytes: int
    largest_hole_bytes: int | None
    outside_torch_bytes: int | None
    other_processes_bytes: int | None
    free_bytes: int | None
    cap_bytes: int | None
    capacity_bytes: int | None


class Need(Struct):
    bytes: int
    range_bytes: list[int]


class Fix(Struct):
    fix: str
    claim: str
    gain: str | None
    cost: str | None
    edits: list[Edit]
    source: str | None
    caveats: list[str]
    set: dict[str, Value]
    # These are null for a fix that is not predicted.
    saves_bytes: int | None
    saves_ms: float | None
    peak_bytes: int | None
    fits: bool | None


class Edit(Struct):
    where: str
    code: str
    detail: str | None


class Time(Struct):
    steps: int
    step_ms: float
    by_part: dict[str, float]
    other_by_cause: dict[str, float]
    by_timer: dict[str, float]
    left_out: list[LeftOutStep]
    copies: list[Copies]
    collectives: Collectives
    untraced: Untraced | None


class Untraced(Struct):
    steps: int
    step_ms: float
    step_ms_range: list[float]
    mean_ms: float
    bound_by: str | None


class LeftOutStep(Struct):
    name: str
    reason: str
    ms: float


class Copies(Struct):
    direction: str
    pinned: bool | None
    bytes: int
    gb_per_s: float | None
    exposed_ms: float
    overlapped_ms: float


class Collectives(Struct):
    exposed_ms: float
    overlapped_ms: float


class Model(Struct):
    role: str
    bytes: int
    site: str | None


class Buckets(Struct):
    bytes: int
    elements: int
    element_bytes: int
    count: int
    measured: bool


class ModelState(Struct):
    parameters: int
    world_size: int
    zero_stage: int
    expected_gpu: dict[str, int]
    expected_host: dict[str, int]
    measured_gpu: dict[str, int] | None
    deepspeed_estimate_bytes: int | None
    assumptions: list[str]


class Finding(Struct):
    code: str
    severity: str
    title: str
    rank: int | None
    device: str
    evidence: str
    fix: str
    fixes: list[Fix]
    wont_help: str


class Gate(Struct):
    """An entry of `gates`, the key that `--fail-on` adds to an `Analysis` or a `Diff`."""

    gate: str
    result: str
    reason: str


# tracekit diff


class Diff(Struct):
    schema: int
    summary: str
    memory: MemoryChange | None
    time: TimeChange | None
    regression: bool
    settings: list[SettingChange]
    findings: list[Finding]
    notes: list[str]


class MemoryChange(Struct):
    peak_delta_bytes: int
    reserved_delta_bytes: int | None
    before_bytes: int
    after_bytes: int
    noise_bytes: int
    by_category: dict[str, int]
    by_holder: list[HolderChange]
    by_site: list[SiteChange]


class HolderChange(Struct):
    path: str
    delta_bytes: int


class SiteChange(Struct):
    site: str | None
    category: str
    delta_bytes: int


class TimeChange(Struct):
    step_delta_ms: float
    before_ms: float
    after_ms: float
    noise_ms: float
    by_part: dict[str, float]
    by_operator: list[OperatorChange]
    other_by_cause: dict[str, float]
    by_kernel: list[KernelChange]
    untraced: UntracedChange | None


class UntracedChange(Struct):
    step_delta_ms: float
    before_ms: float
    after_ms: float
    noise_ms: float
    mean_delta_ms: float
    steps: list[int]


class OperatorChange(Struct):
    operator: str
    part: str
    delta_ms: float


class KernelChange(Struct):
    kernel: str
    before_calls: float
    after_calls: float
    delta_ms: float


class SettingChange(Struct):
    key: str
    before: Value
    after: Value
    source: str


# tracekit whatif, and tracekit tune


class Prediction(Struct):
    schema: int
    peak_bytes: int
    range_bytes: list[int]
    reserved_bytes: int | None
    host_bytes: int | None
    host_peak_bytes: int | None
    host_range_bytes: list[int] | None
    host_by_category: dict[str, int] | None
    machine: Machine | None
    step_ms: float | None
    step_ms_range: list[float] | None
    step_by_part: dict[str, float] | None
    available_bytes: int | None
    available_range_bytes: list[int] | None
    fits: bool | None
    largest_micro_batch: int | None
    by_category: dict[str, int]
    phase: str | None
    present: dict[str, Value]
    fix: Fix | None
    fixes: list[Fix]
    notes: list[str]
    simulated: bool


class Plan(Prediction):
    model: str
    parameters: int
    trained_parameters: int
    largest_sequence_length: int | None


class Machine(Struct):
    ranks: int
    peak_bytes: int
    ram_bytes: int | None
    fits: bool | None


class Tuning(Struct):
    schema: int
    candidates: list[Candidate]
    available_bytes: int | None
    present: dict[str, Value]
    notes: list[str]
    simulated: bool


class Candidate(Struct):
    set: dict[str, Value]
    fits: bool | None
    peak_bytes: int
    range_bytes: list[int]
    reserved_bytes: int | None
    host_peak_bytes: int | None
    host_range_bytes: list[int] | None
    host_by_category: dict[str, int] | None
    machine: Machine | None
    step_ms: float | None
    step_ms_range: list[float] | None
    step_by_part: dict[str, float] | None
    short_bytes: Shortage
    fix: Fix | None


class Shortage(Struct):
    gpu: int
    host: int


# tracekit.holders()


class Holders(Struct):
    schema: int
    device: str
    holders: list[Holder]
    stopped_by: str | None
