"""Where a step's time goes. Every figure is a mean per step, in milliseconds, unless it says otherwise."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import fmean

COMPUTE = "compute"
COMMUNICATION = "communication"
TO_DEVICE = "host_to_device"
TO_HOST = "device_to_host"
CPU_OPTIMIZER = "cpu_optimizer"
ALLOCATOR = "allocator"
DATA_LOADING = "data_loading"
OTHER = "other"
# An instant goes to the first of these that has a claim on it.
PARTS = (COMPUTE, COMMUNICATION, TO_DEVICE, TO_HOST, CPU_OPTIMIZER, ALLOCATOR, DATA_LOADING, OTHER)


@dataclass(frozen=True)
class Traffic:
    """Copies or collectives of one sort."""

    part: str
    pinned: bool | None = None
    fetch: bool = False  # brings ZeRO-3's or FSDP's weights for a forward or backward pass
    count: float = 0
    size: float = 0
    busy: float = 0
    exposed: float = 0  # the part of `busy` in which no kernel ran

    @property
    def gb_per_second(self) -> float | None:
        return self.size / self.busy / 1e6 if self.size and self.busy else None


@dataclass(frozen=True)
class LeftOut:
    name: str
    reason: str
    length: float


@dataclass(frozen=True)
class Timing:
    steps: tuple[dict[str, float], ...]  # each step of the baseline, by part
    by_operator: dict[tuple[str, str], float] = field(default_factory=dict)  # by part and operator
    left_out: tuple[LeftOut, ...] = ()
    traffic: tuple[Traffic, ...] = ()
    allocator_calls: dict[str, float] = field(default_factory=dict)
    kernels: float = 0
    synchronisations: float = 0  # calls in which the host waits for the GPU
    host_optimizer: str | None = None  # its class, if it runs on the host
    loader_has_workers: bool | None = None
    operator_names: frozenset[str] = frozenset()
    gradients: int = 0  # weights that one backward pass reaches
    passes: int = 0  # backward passes in a step, where the trace shows them
    stepped: bool = True  # whether the optimizer was seen to run
    includes_first: bool = False  # the profiler's very first step, which may hold warm-up
    marked: bool = True  # whether the steps are the profiler's own, not the whole trace taken as one
    with_stacks: bool = False  # recording them slows the host
    from_log: bool = False

    @property
    def totals(self) -> list[float]:
        return [sum(step.values()) for step in self.steps]

    @property
    def step(self) -> float:
        return fmean(self.totals)

    @property
    def by_part(self) -> dict[str, float]:
        return {part: self.of(part) for part in PARTS}

    def samples(self, part: str) -> list[float]:
        return [step.get(part, 0) for step in self.steps]

    def of(self, *parts: str) -> float:
        return sum(fmean(self.samples(part)) for part in parts)

    def moved(self, *parts: str, pinned: bool | None = None, fetch: bool | None = None) -> Traffic:
        """The sum of the traffic that matches."""
        found = [t for t in self.traffic if t.part in parts and pinned in (None, t.pinned) and fetch in (None, t.fetch)]
        return Traffic(
            parts[0],
            pinned,
            bool(fetch),
            *(sum(getattr(one, figure) for one in found) for figure in ("count", "size", "busy", "exposed")),
        )

    def operators_of(self, part: str) -> dict[str, float]:
        """Longest first."""
        found = {name: length for (owner, name), length in self.by_operator.items() if owner == part}
        return dict(sorted(found.items(), key=lambda item: (-item[1], item[0])))
