"""What a stack alone says about the phase of training."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum

from tracekit.stacks import FRAMEWORK_FILE, NO_STACK, Frame, Kind, Stacks


class Hint(IntEnum):
    NONE = 0
    SETUP = 1
    FORWARD = 2
    BACKWARD = 3
    RECOMPUTE = 4  # a forward pass run again inside backward
    OPTIMIZER = 5


class _Role(IntEnum):
    NONE = 0
    BACKWARD = 1
    MODULE_CALL = 2
    FORWARD_OPERATOR = 3
    SETUP = 4
    OPTIMIZER = 5
    OPTIMIZER_ANNOTATION = 6
    CLOSURE = 7  # runs forward and backward from inside optimizer.step(), as Lightning does


# Matched against "path:function".
_PYTHON_ROLES = (
    (
        _Role.BACKWARD,
        r"(torch/(autograd/(__init__|graph)|_tensor)|deepspeed/runtime/.*)\.py:(\w*_)?(backward|grad)$",
    ),
    (_Role.BACKWARD, r"deepspeed/runtime/engine\.py:(_backward_\w+|allreduce_gradients)$"),
    (
        _Role.MODULE_CALL,
        r"torch/nn/modules/module\.py:(_call_impl|_wrapped_call_impl)$|:(forward|compute_loss)$",
    ),
    (_Role.CLOSURE, r":(_wrap_)?closure$"),
    (_Role.SETUP, r"deepspeed/(__init__\.py:initialize|runtime/engine\.py:__init__)$"),
    (_Role.SETUP, r"torch/nn/modules/\w+\.py:(__init__|_apply|reset_parameters)$|:from_pretrained$"),
    (_Role.OPTIMIZER, r"torch/(optim/\w+|(cuda/)?amp/grad_scaler|nn/utils/clip_grad)\.py:"),
    (_Role.OPTIMIZER, r"deepspeed/.*\.py:(step|_take_model_step)$"),
)
_PYTHON_PATTERNS = [(role, re.compile(pattern)) for role, pattern in _PYTHON_ROLES]
_BACKWARD_OPERATOR = re.compile(r"autograd::engine::evaluate_function|torch::autograd::AccumulateGrad|\w+Backward\d*$")
FORWARD_OPERATOR = re.compile(
    r"aten::(embedding|embedding_bag|linear|addmm|matmul|conv\w+|layer_norm|rms_norm|batch_norm|lstm|gru"
    r"|scaled_dot_product_attention|cross_entropy_loss)$"
    r"|(LinearFunctionForZeroStage3|PreBackwardFunction(ForModule)?|CheckpointFunction|CompiledFunction)$"
    r"|Torch-Compiled Region"
)
_FORWARD_ANNOTATION = re.compile(r"FSDP::(root_)?pre_forward|(Distributed|FullySharded)?DataParallel\.forward")
_ENTRY_POINT = re.compile(r"<module>|_run_module_as_main|_bootstrap|_run_code")


@dataclass(frozen=True)
class StackHints:
    """Lists indexed by stack."""

    hints: list[Hint]
    # The frames inside the outermost module call: the same wherever the model was called from.
    model_site: list[tuple[int, ...] | None]
    has_python: bool


def read_hints(stacks: Stacks, threads_known: bool) -> StackHints:
    roles = [_role(frame) for frame in stacks.frames]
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
        model_site=[
            stack[: len(found) - found[::-1].index(_Role.MODULE_CALL)] if _Role.MODULE_CALL in found else None
            for stack, found in zip(stacks.stacks, per_stack, strict=True)
        ],
        has_python=bool(python),
    )


def _role(frame: Frame) -> _Role:
    if frame.kind is Kind.PYTHON:
        place = f"{frame.file}:{frame.name}"
        return next((role for role, pattern in _PYTHON_PATTERNS if pattern.search(place)), _Role.NONE)
    if frame.kind is Kind.MODULE:
        return _Role.MODULE_CALL
    if frame.kind is Kind.OPERATOR:
        if _BACKWARD_OPERATOR.match(frame.name):
            return _Role.BACKWARD
        return _Role.FORWARD_OPERATOR if FORWARD_OPERATOR.match(frame.name) else _Role.NONE
    if frame.kind is Kind.ANNOTATION:
        if frame.name.startswith("Optimizer."):
            return _Role.OPTIMIZER_ANNOTATION
        return _Role.FORWARD_OPERATOR if _FORWARD_ANNOTATION.match(frame.name) else _Role.NONE
    return _Role.NONE


def _autograd_thread_stacks(stacks: Stacks, roles: list[list[_Role]], python: set[int]) -> set[int]:
    """Stacks that begin in a hook or a custom function, not where the program's own threads begin."""
    roots = [next((frame for frame in reversed(stack) if frame in python), None) for stack in stacks.stacks]
    program_roots = set()
    for root, found in zip(roots, roles, strict=True):
        if root is not None:
            frame = stacks.frames[root]
            trains = any(role in found for role in (_Role.MODULE_CALL, _Role.OPTIMIZER, _Role.SETUP))
            if _ENTRY_POINT.fullmatch(frame.name) or (trains and not FRAMEWORK_FILE.search(frame.file)):
                program_roots.add((frame.file, frame.name))
    return {
        number
        for number, root in enumerate(roots)
        if root is not None and (stacks.frames[root].file, stacks.frames[root].name) not in program_roots
    }


def _hint(roles: list[_Role], tracked: list[bool], on_autograd_thread: bool) -> Hint:
    if _Role.BACKWARD in roles or on_autograd_thread:
        inside = roles.index(_Role.BACKWARD) if _Role.BACKWARD in roles else len(roles)
        return Hint.RECOMPUTE if _Role.MODULE_CALL in roles[:inside] or any(tracked[:inside]) else Hint.BACKWARD
    if _Role.MODULE_CALL in roles:
        return Hint.FORWARD
    if _Role.SETUP in roles:
        return Hint.SETUP
    if _Role.CLOSURE in roles:
        roles = roles[: roles.index(_Role.CLOSURE)]
    if _Role.OPTIMIZER in roles:
        return Hint.OPTIMIZER
    # An optimizer's own matrix products run with autograd off; a closure's run with it on.
    in_step = _Role.OPTIMIZER_ANNOTATION in roles
    if _Role.FORWARD_OPERATOR in roles and (any(tracked) or not in_step):
        return Hint.FORWARD
    return Hint.OPTIMIZER if in_step else Hint.NONE
