"""What is kept of a walk of the live process: who holds the memory, and what the failing statement asked for."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from tracekit.evidence.walk import Operand, SourceLine, Statement, WalkedHolder

OTHERS = "(other holders)"


@dataclass(frozen=True)
class Holder:
    """One row of an account. Its `path` is None for what no reference leads to."""

    path: str | None
    size: int
    count: int
    shape: tuple[int, ...] | None = None  # This and the type are given where all its tensors have the same.
    dtype: str | None = None
    found: WalkedHolder | None = None
    used: int | None = None  # Where its tensors are views, the bytes that they cover.
    shared: int = 0  # The bytes that another reference would still keep.
    per_pass: int | None = None  # What it gains with each forward pass, if it grows.


class Content(Enum):
    """What most of a keeper's bytes are. It decides the fix."""

    GRAPHS = auto()
    VIEWS = auto()
    MODELS = auto()
    TENSORS = auto()


@dataclass(frozen=True)
class Keeper:
    """A variable, an attribute or a container that keeps blocks from one pass to the next."""

    found: WalkedHolder
    size: int
    passes: int  # So many forward passes added to it.
    content: Content
    is_scalar: bool  # The tensors in it, as against those in the graphs behind them, have one element each.
    own_tensors_pile_up: bool  # Those tensors take much room by themselves, and it gains more of them.
    outlived_backward: bool  # A backward pass has come and gone since its oldest block was made.
    also: str | None  # Another reference, if that keeps most of the same blocks.

    @property
    def name(self) -> str:
        return self.found.variable


@dataclass(frozen=True)
class Request:
    """The statement whose request failed."""

    own: Statement | None  # The innermost of the user's own.
    inner: Statement | None  # The innermost that names a tensor, or the node that backward was running.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    is_by_rows: bool = False  # Each of its rows comes from one row of an operand, so it can be made in pieces.
    broadcast: tuple[Operand, Operand] | None = None  # These two were stretched to the shape.
    broadcast_at: SourceLine | None = None
    inputs: tuple[Operand, ...] = ()  # The model was called with these.
    batch: int | None = None  # Their first dimension, if they share it and the pass's memory follows it.

    @property
    def tensor(self) -> str | None:
        return None if self.shape is None else spelled_tensor(self.shape, self.dtype)


def spelled_shape(shape: tuple[int, ...]) -> str:
    return str(list(shape))


def spelled_tensor(shape: tuple[int, ...], dtype: str | None) -> str:
    return f"{dtype} {spelled_shape(shape)}" if dtype else spelled_shape(shape)
