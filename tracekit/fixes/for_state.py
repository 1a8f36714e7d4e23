"""The cures for a model's state that is too large for its one GPU, short of adopting another framework."""

from __future__ import annotations

from tracekit.fix_catalogue import for_culprits, for_room
from tracekit.fix_catalogue.fix import Fix
from tracekit.measured_device import MeasuredDevice
from tracekit.oom.verdict import Verdict
from tracekit.vocabulary import categories, holdings, optimizers
from tracekit.vocabulary.elements import BYTES_OF_DTYPE

# A cure is offered if what it leaves is within this share of the room. It is chosen to allow for the allocator's holes.
_USABLE_SHARE = 0.9
_NARROW_BYTES, _WIDE_BYTES = 2, 4
# 8-bit Adam keeps two bytes for each weight. Adafactor keeps next to nothing, and its step copies one weight so often.
_EIGHT_BIT_STATE_BYTES = 2
_ADAFACTOR_SCRATCH = 2


def cheap_cures(device: MeasuredDevice, verdict: Verdict) -> list[Fix]:
    """Returns those whose arithmetic leaves room, the mildest first. None is promised to fit."""
    facts, footprint, account = device.facts, device.footprint, verdict.account
    weights = verdict.moment.of(categories.PARAMETER)
    if footprint is None or not weights or account.headroom is None:
        return []
    room = _USABLE_SHARE * (account.reserved + account.headroom)
    activations = footprint.category_peaks.get(categories.ACTIVATION, 0)
    stated = _stated_width(device, verdict)
    # What nothing states is taken at its worst: the gradients are as wide, and the elements as many, as they can be.
    trained = min(weights, facts.parameters * (stated or _WIDE_BYTES)) if facts.parameters else weights
    elements = facts.parameters or weights // (stated or _NARROW_BYTES)
    if facts.adapters or 2 * trained < weights:  # Most of it is frozen, so the optimizer is not the trouble.
        return [for_culprits.LOAD_IN_16_BITS() if stated == _WIDE_BYTES else for_room.QUANTISE_FROZEN()]
    staying = weights + verdict.moment.of(categories.USER, categories.WORKSPACE)
    # Gradients are made as activations are freed, so the two are never whole at once.
    without_state = staying + max(trained, activations) + min(trained, activations) / 2
    cures = []
    if optimizers.kind_of(facts.optimizer).state.usual > 1:
        if without_state + _EIGHT_BIT_STATE_BYTES * elements <= room:
            cures.append(for_room.EIGHT_BIT_OPTIMIZER())
        if without_state + _ADAFACTOR_SCRATCH * verdict.moment.largest_weight <= room:
            cures.append(for_room.ADAFACTOR())
    if staying + activations <= room:
        cures.append(for_room.TRAIN_ADAPTERS())
    return cures


def _stated_width(device: MeasuredDevice, verdict: Verdict) -> int | None:
    """Returns the bytes of a weight's element, if the recorder or the job's facts give them."""
    weights = (one for one in verdict.moment.holders if one.found and one.found.holds == holdings.WEIGHTS)
    return next((BYTES_OF_DTYPE.get(one.dtype) for one in weights if one.dtype), None) or device.facts.weight_bytes
