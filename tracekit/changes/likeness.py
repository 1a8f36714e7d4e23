"""Whether two runs are alike enough for a cause to be named."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from tracekit.device import Device
from tracekit.frameworks.names import FSDP

# All of these thresholds are chosen, not measured.
# Runs of one model share this part of their operators. A run with fewer operators than the second says too little.
_SAME_OPERATORS = 0.25
_MIN_OPERATORS = 8
# Stated counts of one model's parameters differ by at most this ratio, which leaves room for padding.
_SAME_COUNT = 1.02
# Sizes read from gradients count a tied or recomputed weight more than once.
_SAME_SIZE = 1.12


def other_gpu(a: Device, b: Device) -> str | None:
    return f"{a.gpu_model} and {b.gpu_model}" if a.gpu_model and b.gpu_model and a.gpu_model != b.gpu_model else None


def other_model(a: Device, b: Device) -> str | None:
    """Returns the evidence that the runs trained different models, if there is any."""
    return next(_model_differences(a, b), None)


def _model_differences(a: Device, b: Device) -> Iterator[str]:
    files = [device.footprint.model_files if device.footprint else frozenset() for device in (a, b)]
    if all(files) and files[0].isdisjoint(files[1]):
        yield f"forward runs in {min(files[0])} in one, and in {min(files[1])} in the other"
    first, second = _possible_sizes(a), _possible_sizes(b)
    if first and second:
        size_a, size_b = min(product(first, second), key=lambda pair: max(pair) / min(pair))
        allowed = _SAME_COUNT if a.facts.certain.parameters and b.facts.certain.parameters else _SAME_SIZE
        if max(size_a, size_b) / min(size_a, size_b) > allowed:
            if len(first) == len(second) == 1:
                yield f"they train {size_a / 1e6:,.1f}M and {size_b / 1e6:,.1f}M parameters"
            else:
                yield "their gradients differ in size"
    elif a.time and b.time and FSDP not in (a.facts.strategy, b.facts.strategy):
        counts = a.time.gradients, b.time.gradients
        if min(counts) and max(counts) / min(counts) > _SAME_SIZE and not (a.failed or b.failed):
            yield f"they train {counts[0]:,} and {counts[1]:,} weight tensors"
    if a.time and b.time and min(len(a.time.operator_names), len(b.time.operator_names)) >= _MIN_OPERATORS:
        shared = a.time.operator_names & b.time.operator_names
        if len(shared) < _SAME_OPERATORS * min(len(a.time.operator_names), len(b.time.operator_names)):
            yield "they run hardly any of the same operators"


def _possible_sizes(device: Device) -> list[float]:
    """Returns the possible counts of trained parameters. Gradients' bytes leave two unless their width is known."""
    footprint = device.footprint
    if device.facts.certain.parameters:
        return [device.facts.certain.parameters]
    # FSDP's gradients are flat buffers, and a trace without shapes can take other tensors for gradients.
    if not footprint or footprint.inferred or device.facts.strategy == FSDP:
        return []
    if not footprint.holds.requested_sizes:  # a failure may have cut its only backward pass short
        return [footprint.weights.trained_elements] if footprint.weights.trained_elements and not device.oom else []
    widths = [device.facts.certain.weight_bytes] if device.facts.certain.weight_bytes else [2, 4]
    return [footprint.weights.trained_bytes / width for width in widths if footprint.weights.trained_bytes]
