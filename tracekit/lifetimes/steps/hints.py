"""What a stack alone says about the phase of training."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum

from tracekit.evidence.stacks import Stacks
from tracekit.frameworks import registry
from tracekit.vocabulary.frames import NO_STACK, Frame, Kind


class Hint(IntEnum):
    """The phase that one stack shows."""

    NONE = 0
    SETUP = 1
    FORWARD = 2
    BACKWARD = 3
    RECOMPUTE = 4  # a forward pass run again inside backward
    OPTIMIZER = 5


class _FrameRole(IntEnum):
    """What one frame says of the phase. `_hint` combines those of a stack."""

    NONE = 0
    BACKWARD = 1
    MODULE_CALL = 2
    FORWARD_OPERATOR = 3
    SETUP = 4
    OPTIMIZER = 5
    OPTIMIZER_ANNOTATION = 6
    CLOSURE = 7  # runs forward and backward from inside optimizer.step(), as Lightning does
    COMPILED_BACKWARD = 8
    RECOMPUTING = 9


_BACKWARD_OPERATOR = re.compile(r"autograd::engine::evaluate_function|torch::autograd::AccumulateGrad|\w+Backward\d*$")
_ENTRY_POINT = re.compile(r"<module>|_run_module_as_main|_bootstrap|_run_code")


@dataclass(frozen=True)
class StackHints:
    """What each stack shows, in lists that are indexed by the stack's number."""

    hints: list[Hint]
    # The frames inside the outermost module call: the same wherever the model was called from.
    frames_in_model: list[tuple[int, ...] | None]
    has_python: bool


def read_hints(stacks: Stacks, threads_known: bool) -> StackHints:
    """Reads every stack's phase.

    Without `threads_known`, the stacks of autograd's threads have to be told by their outermost frames.
    """
    roles = _roles_of(stacks.frames)
    python = {number for number, frame in enumerate(stacks.frames) if frame.kind is Kind.PYTHON}
    tracked = {number for number, frame in enumerate(stacks.frames) if frame.tracked}
    per_stack = [[roles[frame] for frame in stack] for stack in stacks.stacks]
    hooks = set() if threads_known else _autograd_thread_stacks(stacks, per_stack, python)
    hints = [
        _hint(found, [frame in tracked for frame in stack], number in hooks)
        for number, (stack, found) in enumerate(zip(stacks.stacks, per_stack, strict=True))
    ]
    # Python-only stacks are empty on autograd's threads, and nowhere else.
    if python and not threads_known and not stacks.has(lambda frame: frame.kind is Kind.NATIVE):
        hints[NO_STACK] = Hint.BACKWARD
    return StackHints(
        hints=hints,
        frames_in_model=[_inside_model(stack, found) for stack, found in zip(stacks.stacks, per_stack, strict=True)],
        has_python=bool(python),
    )


def _inside_model(stack: tuple[int, ...], roles: list[_FrameRole]) -> tuple[int, ...] | None:
    """Returns the frames up to and including the outermost module call, or None if there is no such call."""
    if _FrameRole.MODULE_CALL not in roles:
        return None
    frames_outside = roles[::-1].index(_FrameRole.MODULE_CALL)
    return stack[: len(roles) - frames_outside]


def _roles_of(frames: list[Frame]) -> list[_FrameRole]:
    """Returns what each frame says of the phase, by the patterns of all frameworks."""
    patterns = registry.patterns()
    forward_operator, forward_annotation = map(re.compile, (patterns.forward_operators, patterns.forward_annotations))
    # A call that matches several of these has the first one's role.
    calls = {
        _FrameRole.COMPILED_BACKWARD: re.compile(patterns.compiled_backward_calls),
        _FrameRole.BACKWARD: re.compile(patterns.backward_calls),
        _FrameRole.RECOMPUTING: re.compile(patterns.recomputing_calls),
        _FrameRole.MODULE_CALL: re.compile(patterns.model_calls),
        _FrameRole.CLOSURE: re.compile(patterns.closure_calls),
        _FrameRole.SETUP: re.compile(patterns.setup_calls),
        _FrameRole.OPTIMIZER: re.compile(patterns.optimizer_calls),
    }

    def role_of(frame: Frame) -> _FrameRole:
        if frame.kind is Kind.PYTHON:
            call = frame.call()
            return next((role for role, pattern in calls.items() if pattern.search(call)), _FrameRole.NONE)
        if frame.kind is Kind.MODULE:
            return _FrameRole.MODULE_CALL
        if frame.kind is Kind.OPERATOR:
            if _BACKWARD_OPERATOR.match(frame.name):
                return _FrameRole.BACKWARD
            return _FrameRole.FORWARD_OPERATOR if forward_operator.match(frame.name) else _FrameRole.NONE
        if frame.kind is Kind.ANNOTATION:
            if frame.name.startswith("Optimizer."):
                return _FrameRole.OPTIMIZER_ANNOTATION
            return _FrameRole.FORWARD_OPERATOR if forward_annotation.match(frame.name) else _FrameRole.NONE
        return _FrameRole.NONE

    return [role_of(frame) for frame in frames]


def _autograd_thread_stacks(stacks: Stacks, roles: list[list[_FrameRole]], python: set[int]) -> set[int]:
    """Returns the stacks that begin in a hook or a custom function, not where the program's own threads begin."""
    roots = [next((frame for frame in reversed(stack) if frame in python), None) for stack in stacks.stacks]
    program_roots, engine_file = set(), re.compile(registry.patterns().engine_files)
    for root, found in zip(roots, roles, strict=True):
        if root is not None:
            frame = stacks.frames[root]
            trains = any(role in found for role in (_FrameRole.MODULE_CALL, _FrameRole.OPTIMIZER, _FrameRole.SETUP))
            if _ENTRY_POINT.fullmatch(frame.name) or (trains and not engine_file.search(frame.file)):
                program_roots.add((frame.file, frame.name))
    return {
        number
        for number, root in enumerate(roots)
        if root is not None and (stacks.frames[root].file, stacks.frames[root].name) not in program_roots
    }


def _hint(roles: list[_FrameRole], tracked: list[bool], on_autograd_thread: bool) -> Hint:
    """Returns the phase of one stack. `roles` and `tracked` have an entry for each frame, innermost first."""
    if _FrameRole.COMPILED_BACKWARD in roles:
        return Hint.RECOMPUTE if _FrameRole.RECOMPUTING in roles else Hint.BACKWARD
    if _FrameRole.BACKWARD in roles or on_autograd_thread:
        inside = roles.index(_FrameRole.BACKWARD) if _FrameRole.BACKWARD in roles else len(roles)
        return Hint.RECOMPUTE if _FrameRole.MODULE_CALL in roles[:inside] or any(tracked[:inside]) else Hint.BACKWARD
    if _FrameRole.MODULE_CALL in roles:
        return Hint.FORWARD
    if _FrameRole.SETUP in roles:
        return Hint.SETUP
    if _FrameRole.CLOSURE in roles:
        roles = roles[: roles.index(_FrameRole.CLOSURE)]
    if _FrameRole.OPTIMIZER in roles:
        return Hint.OPTIMIZER
    # An optimizer's own matrix products run with autograd off; a closure's run with it on.
    in_step = _FrameRole.OPTIMIZER_ANNOTATION in roles
    if _FrameRole.FORWARD_OPERATOR in roles and (any(tracked) or not in_step):
        return Hint.FORWARD
    return Hint.OPTIMIZER if in_step else Hint.NONE
