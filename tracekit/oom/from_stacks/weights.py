"""The weights alone, while a model is built or loaded."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from tracekit.evidence.job import JobFacts
from tracekit.evidence.stacks import call_test, is_user_code
from tracekit.fix_catalogue import for_culprits, for_room, wont_help
from tracekit.frameworks import registry
from tracekit.frameworks.deepspeed.sizing import USUAL_WEIGHT_BYTES
from tracekit.frameworks.names import DEEPSPEED, FSDP
from tracekit.frameworks.predicates import has_role
from tracekit.lifetimes.replay import bytes_of
from tracekit.memory.model_size import width_by_squares
from tracekit.oom.culprit import Culprit
from tracekit.oom.scene import Scene, Traceback, blaming
from tracekit.vocabulary import causes, culprits
from tracekit.vocabulary.activities import Activity
from tracekit.vocabulary.frames import Frame, Kind
from tracekit.vocabulary.labels import Role
from tracekit.vocabulary.note import NoteKind

# The weights must be this share of all memory. It is chosen to allow for the scratch of a cast.
_LEAST_SHARE = 0.8
_BITS_IN_A_BYTE = 8
_SIXTEEN_BITS = re.compile(r"b?float16|\.half\(|load_in_[48]bit|quantization")

_WEIGHTS = NoteKind("the weights alone fill the GPU")
_BUILT_TENSORS = NoteKind("what your own constructor makes fills the GPU, whether it is data or weights")
_WEIGHTS_HELD = NoteKind("{size:bytes} of< {bits}-bit> weights were made, and the model is not whole yet")
_RESIDENT_HELD = NoteKind("your own code made it, as {count:plural tensor}<, at {line}>")


def in_memory(scene: Scene) -> Culprit | None:
    held = scene.rows.filter(has_role(Role.BUILT_WEIGHT))
    is_building = scene.moment.activity is Activity.SETUP and held["failed"].any()
    if not is_building or bytes_of(held) < _LEAST_SHARE * bytes_of(scene.rows):
        return None
    if _is_own_constructor(scene.frames_of(held)):
        line = scene.line_of(held)
        fixes = for_culprits.DATA_ON_THE_HOST(line=line), for_culprits.NARROWER_DATA(), for_culprits.SHRINK_IF_WEIGHTS()
        evidence = _RESIDENT_HELD(count=held.height, line=line)
        return blaming(Culprit(None, _BUILT_TENSORS(), fixes, (evidence,), is_inferred=True), held, None)
    width = scene.memory.facts.weight_bytes or width_by_squares(scene.memory.table)
    evidence = _WEIGHTS_HELD(size=bytes_of(held), bits=width and width * _BITS_IN_A_BYTE)
    line = scene.models[-1].line if scene.models else scene.line_of(held)
    culprit = _culprit(scene.memory.facts, line, is_narrow=width == USUAL_WEIGHT_BYTES)
    return blaming(replace(culprit, evidence=(evidence,)), held, None)


def _is_own_constructor(frames: Sequence[Frame]) -> bool:
    """A tensor that the user's own code makes, below no library's call, may as well be a buffer of data."""
    python = [frame for frame in frames if frame.kind is Kind.PYTHON]
    wrappers = re.compile(registry.patterns().wrapper_files)
    innermost = next((frame for frame in python if not wrappers.search(frame.file)), None)
    is_building = any(map(call_test(registry.patterns().building_calls), python))
    return innermost is not None and is_user_code(innermost) and not is_building


def in_traceback(traceback: Traceback) -> Culprit | None:
    patterns = registry.patterns()
    is_building = traceback.passes(f"{patterns.building_calls}|torch/nn/modules/\\w+\\.py:__init__$")
    if traceback.activity is not Activity.SETUP or not is_building:
        return None
    is_narrow = any(_SIXTEEN_BITS.search(code) for code in traceback.code)
    return _culprit(traceback.facts, traceback.line, is_narrow)


def _culprit(facts: JobFacts, line: str | None, is_narrow: bool) -> Culprit:
    fixes = [for_culprits.QUANTISE_OR_SPREAD()]
    if not is_narrow:
        fixes.insert(0, for_culprits.LOAD_IN_16_BITS(line=line))
    # A job that is about to shard its model never needs it whole.
    if facts.strategy == FSDP:
        fixes = [for_culprits.BUILD_ON_META()]
    elif facts.zero_stage == 3:
        fixes = [for_room.OFFLOAD_WEIGHTS(), for_room.MORE_GPUS()] if facts.zero_init else [for_room.BUILD_SHARDED()]
    elif facts.strategy == DEEPSPEED:
        fixes = [for_room.ZERO_STAGE_3(), for_room.BUILD_SHARDED()]
    useless = (wont_help.NOT_THE_BATCH(),)
    return Culprit(culprits.WEIGHTS, _WEIGHTS(), tuple(fixes), wont_help=useless, cause=causes.MODEL_STATE)
