"""Why a request failed, judged from the state at that request."""

from __future__ import annotations

from tracekit.memory.composition import Composition
from tracekit.memory.leaks import Growth
from tracekit.oom.accounting import FRAGMENTATION_SHARE, Account, failed_far_below_capacity
from tracekit.units import GIB
from tracekit.vocabulary import causes

# Something counts as the cause from these shares. They are chosen, and tested on the failures among the fixtures.
# Other processes must hold this share of the device.
_OTHER_PROCESS_SHARE = 0.10
# What earlier passes left behind must be this share of what PyTorch held and wanted.
_LEAK_SHARE = 0.15
# With only a message to go by, one request must be this share of the device or of its cap.
_LARGE_REQUEST_SHARE = 0.5
# Where an earlier step got as far, this share of the reserved bytes lying idle proves fragmentation.
_PROVEN_FRAGMENTATION_SHARE = 0.02
# Where none did, this share must be left over after the request. The second applies to a message without a capture.
_SPARE_SHARE = 0.05
_LEAST_SPARE_SHARE = 0.01
# This is a round figure for the CUDA context and libraries, which take 0.7 to 1.3 GiB in the fixtures' logs.
_CONTEXT_BYTES = GIB
# An unknown total is taken to be so large that nothing is a share of it.
_UNKNOWN_TOTAL = 1 << 62


def judge(account: Account, composition: Composition | None, growth: Growth | None, survived_level: int = 0) -> str:
    """Returns the first of the `causes` that the evidence supports.

    `survived_level` is the most that an earlier, finished step had allocated.
    """
    shortfall = account.request - (account.headroom or 0)
    others, device = account.other_processes or 0, account.capacity or account.reserved
    cap_refused = account.cap is not None and (account.free or 0) >= account.request
    if others >= max(shortfall, _OTHER_PROCESS_SHARE * device, 1) and not cap_refused:
        return causes.OTHER_PROCESS
    held = composition.total if composition else account.allocated or _UNKNOWN_TOTAL
    if growth and growth.kept >= _LEAK_SHARE * held:
        return causes.LEAK
    if failed_far_below_capacity(account):
        return causes.UNDETERMINED
    if _is_fragmented(account, composition, survived_level):
        return causes.FRAGMENTATION
    if composition is None:
        room = account.cap or account.capacity or _UNKNOWN_TOTAL
        return causes.LARGE_ALLOCATION if account.request > _LARGE_REQUEST_SHARE * room else causes.UNDETERMINED
    heaviest = composition.heaviest()
    # Trimming activations is no cure when the model's state alone will not fit.
    settled_state = composition.groups[causes.MODEL_STATE] + composition.state_to_come
    reach = account.reserved + (account.request if account.headroom is None else account.headroom)
    return causes.MODEL_STATE if settled_state > reach and heaviest != causes.UNDETERMINED else heaviest


def _is_fragmented(account: Account, composition: Composition | None, survived_level: int) -> bool:
    """Tells whether the step would have had room, had the idle cache been in one piece."""
    headroom = account.headroom
    if headroom is None:  # For a trace it is all of the device that is not reserved, less a context's worth.
        headroom = 0 if account.capped else max(0, min(account.request, (account.unaccounted or 0) - _CONTEXT_BYTES))
    spare = account.usable_cache + headroom - account.request
    if not account.usable_cache or spare < 0:
        return False
    if (account.allocated or 0) - account.rounding + account.request <= survived_level:
        return account.usable_cache >= _PROVEN_FRAGMENTATION_SHARE * account.reserved
    # No earlier step got this far, so the failed request is seldom the last that the step will make.
    to_come = composition.state_to_come if composition and composition.heaviest() == causes.MODEL_STATE else 0
    if composition and composition.is_first_forward:
        # The rest of the pass, and backward after it, are taken to need as much again.
        to_come += composition.groups[causes.ACTIVATIONS] + composition.groups[causes.LARGE_ALLOCATION]
    margin = (_SPARE_SHARE if composition else _LEAST_SPARE_SHARE) * account.reserved
    return spare >= to_come + margin and account.usable_cache >= FRAGMENTATION_SHARE * account.reserved
