"""The shape of a stored analysis, as far as a diff reads it. docs/json.md says what each key means.

Users keep these files, so a field's name never changes, and a new field has a default that stands for "not known".
A key that has its default is left out of the file. Sizes are bytes, and times are milliseconds a step.
"""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tracekit.evidence.plan import Simulation
from tracekit.parsers.bounds import IMPOSSIBLE_BYTES, IMPOSSIBLE_REQUEST
from tracekit.vocabulary.edits import Place

Count = Annotated[int, Meta(ge=0, lt=IMPOSSIBLE_BYTES)]
Positive = Annotated[int, Meta(ge=1, lt=IMPOSSIBLE_BYTES)]
Change = Annotated[int, Meta(gt=-IMPOSSIBLE_BYTES, lt=IMPOSSIBLE_BYTES)]
Amount = Annotated[float, Meta(ge=0, lt=IMPOSSIBLE_BYTES)]  # This is a time, or the mean of a count or a size.
Rate = Annotated[float, Meta(gt=1 / IMPOSSIBLE_BYTES, lt=IMPOSSIBLE_BYTES)]
Category = Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9_]*\Z")]
Remark = Literal["unread_captures", "old_profiler"]
Importance = Literal["decisive", "to_do", "usual", "routine"]
Value = bool | int | float | str
ByOperator = dict[str, dict[str, Amount]]  # The outer key is a part of the step, or a cause of idle time.


class Sparse(Struct, omit_defaults=True):
    """An object whose keys are left out where they have their defaults."""


# These are the keys that people read too. `report/export/json_schema.py` has all of those.


class Analysis(Struct):
    devices: Annotated[list[Device], Meta(min_length=1)]
    findings: list[Finding]
    notes: list[str]
    baseline: Baseline | None = None  # The first release wrote none.


class Device(Struct):
    rank: Count | None
    device: str
    peak: Peak | None
    oom: Oom | None
    time: Time | None
    micro_steps: Count | None


class Peak(Struct):
    bytes: Count
    reserved_bytes: Count | None
    setup_only: bool
    by_category: dict[Category, Count]
    phase: str | None


class Oom(Struct):
    cause: str
    request_bytes: Annotated[int, Meta(ge=0, le=IMPOSSIBLE_REQUEST)] | None
    live_bytes: Count
    by_category: dict[Category, Count]
    survived: bool


class Time(Struct):
    steps: Positive
    step_ms: Amount
    by_part: dict[str, Amount]
    other_by_cause: dict[str, Amount]
    untraced: UntracedTime | None = None


class UntracedTime(Struct):
    step_ms: Amount
    mean_ms: Amount


class Finding(Sparse):
    code: str
    severity: Literal["error", "warning", "info"]
    title: Annotated[str, Meta(min_length=1)]
    rank: Count | None
    evidence: str
    fix: str
    wont_help: str
    fixes: list[Fix] | None = None


class Fix(Struct):
    claim: str
    gain: str | None
    cost: str | None
    edits: list[Edit]
    source: str | None
    caveats: list[str]
    set: dict[str, Value]
    saves_bytes: int | None
    saves_ms: float | None
    peak_bytes: int | None
    fits: bool | None


class Edit(Struct):
    where: Place
    code: str
    detail: str | None


# These are under the key `baseline`.


class Baseline(Struct):
    version: Positive
    coverage: Coverage
    devices: list[Measurements]  # They are in the order of the analysis's own.
    # Ranks mostly share these, so a device gives the positions of its own.
    jobs: list[Job]
    timings: list[Timing]
    raised: list[Raised]
    notes: list[str]
    note_importance: list[Importance] = []  # It is in the order of the notes.


class Coverage(Struct):
    checks: list[str]
    lost: list[Damage]
    damaged: list[Damage]
    partial: list[str]
    logged_ranks: list[Count | None]
    remarks: list[Remark]


class Damage(Sparse):
    path: str
    cause: str
    remedy: str
    rank: Count | None = None


class Raised(Sparse):
    code: str
    device: Count
    ms: float
    size: Change
    finding: Count | Finding  # One that the analysis reports is given by its position there.
    doubts: list[str] = []


class Measurements(Sparse):
    rank: Count | None
    device: str
    is_detailed: bool
    shows: list[str]
    job: Count
    time: Count | None = None
    logged_time: Count | None = None
    footprint: Footprint | None = None
    log: Log | None = None
    nodes: list[Node] = []
    holders: list[tuple[str | None, Count]] = []
    inferred_without_stack: dict[Category, Count] = {}
    leaked: Count | None = None
    counted_peak: Count = 0
    counted_reserved: Count = 0
    capacity: Count | None = None
    outside_torch: Count | None = None
    beyond_torch: Count | None = None
    host_resident: Count | None = None
    gpu_model: str | None = None
    allocator_settings: dict[str, Value] = {}
    lacks_history: bool = False


class Footprint(Sparse):
    category_peaks: dict[Category, Count]
    step_peaks: list[Count]
    requested_sizes: bool
    older_blocks: bool
    inferred: bool
    trained_bytes: Count
    trained_elements: Count
    buckets: tuple[Positive, Positive] | None = None
    model_files: list[str] = []
    sites: list[Site] = []


class Site(Struct, array_like=True):
    category: Category
    file: str
    function: str
    line: int
    label: str
    size: Count


class Log(Sparse):
    has_gap: bool = False
    samples_per_second: list[Rate] = []


class Node(Struct, array_like=True):
    name: str
    target: str | None
    module: str | None
    phase: str | None
    category: Category
    change: Change
    peak_above_start: Change
    peak: Count
    output: Count | None
    device_ms: Amount | None
    wall_ms: Amount | None
    spread_ms: Amount


class Job(Sparse):
    frameworks: list[str] = []
    estimated: list[str] = []
    config: Config | None = None
    simulation: Simulation | None = None
    dimensions: Dimensions | None = None
    lengths: list[Count] = []
    shows_libraries: bool | None = None
    deepspeed_version: str | None = None
    versions: dict[str, str] | None = None
    platform: str | None = None
    accelerator: str | None = None
    launcher: str | None = None
    world_size: Count | None = None
    ranks_seen: Positive = 1
    ranks_per_host: Count | None = None
    parameters: Count | None = None
    has_other_models: bool | None = None
    weight_bytes: Count | None = None
    micro_batch: Count | None = None
    sequence_length: Count | None = None
    tokens: Count | None = None
    gradient_accumulation_steps: Count | None = None
    checkpointing: bool | None = None
    attention: str | None = None
    lora_rank: Count | None = None
    fused_loss: bool | None = None
    quantised: bool | None = None
    zero_stage: Literal[0, 1, 2, 3] | None = None
    zero_init: bool | None = None
    overlap_comm: bool | None = None
    offload_optimizer: bool | None = None
    offload_param: bool | None = None
    optimizer: str | None = None
    optimizer_on_host: bool | None = None
    fused_optimizer: bool | None = None
    scalar_adam: bool | None = None
    expandable_segments: bool | None = None
    lacks_expandable_segments: bool | None = None
    allocator_variable: str | None = None
    allocator_value: str | None = None
    memory_cap: Count | None = None
    threads: Count | None = None


class Config(Struct):
    settings: dict[str, Value]
    version: str | None
    # These are the batch's keys as the user wrote them, "auto" included. They decide where an edit of the batch goes.
    written_batch: dict[str, Value] | None = None


class Dimensions(Sparse):
    hidden: Count | None = None
    layers: Count | None = None
    decoder_layers: Count | None = None
    vocabulary: Count | None = None
    heads: Count | None = None
    key_value_heads: Count | None = None
    head_size: Count | None = None
    intermediate: Count | None = None
    experts: Count | None = None
    expert_intermediate: Count | None = None
    is_gated: bool = False
    has_own_head: bool = False


class Timing(Sparse):
    steps: dict[str, list[Amount]]  # Each part has its length in every step.
    step_names: list[str] = []
    repeats: list[Positive] = []
    left_out: dict[str, Annotated[int, Meta(ge=1, le=1 << 24)]] = {}
    untraced: Untraced | None = None
    source: str | None = None
    marked: bool = True
    only_untraced: bool = False
    includes_first: bool = False
    with_stacks: bool = False
    stepped: bool = True
    host_optimizer: str | None = None
    loader_has_workers: bool | None = None
    kernels: Amount = 0
    synchronisations: Amount = 0
    gradients: Count = 0
    passes: Count = 0
    recomputed: Amount = 0
    idle_by_cause: dict[str, Amount] = {}
    operator_names: list[str] = []
    step_operators: list[ByOperator] = []
    by_operator: ByOperator = {}
    gaps: ByOperator = {}
    by_kernel: dict[str, tuple[Amount, Amount]] = {}
    by_precision: dict[str, Amount] = {}
    compute_by_phase: dict[str, Amount] = {}
    allocator_calls: dict[str, Amount] = {}
    traffic: list[Traffic] = []
    sync_points: list[SyncPoint] = []


class Untraced(Struct):
    count: Positive
    medians: Annotated[list[Rate], Meta(min_length=1)]
    means: Annotated[list[Rate], Meta(min_length=1)]


class Traffic(Sparse):
    part: str
    count: Amount
    size: Amount
    busy: Amount
    exposed: Amount
    critical: Amount
    bus_size: Amount = 0
    pinned: bool | None = None
    fetch: bool = False
    purpose: str | None = None
    collective: str | None = None


class SyncPoint(Struct):
    operator: str
    place: str | None
    bulk: bool
    count: Amount
    gap: Amount
    blocked: Amount
