"""What the recorder found when it walked the live process's objects to see which of them hold device memory.

These structs are decoded straight from a sidecar, so their fields are a stored format. docs/sidecar.md describes each.
"""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from tracekit.vocabulary import holder_kinds
from tracekit.vocabulary.frames import Frame, Kind

_Count = Annotated[int, Meta(ge=0, lt=1 << 50)]
_Large = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
_Dtype = Annotated[str, Meta(pattern=r"^[a-z0-9_]{1,32}\Z")]
Shape = Annotated[tuple[_Large, ...], Meta(max_length=64)]


class SourceLine(Struct, frozen=True):
    """A line of the job's source, with its text if that could be read."""

    file: str = ""
    line: _Count = 0
    text: str | None = None

    @property
    def place(self) -> str:
        return Frame(Kind.PYTHON, "", self.file.replace("\\", "/"), self.line).place()

    def __str__(self) -> str:
        return f"{self.place}: {self.text}" if self.text else self.place


class Operand(Struct, frozen=True):
    """A tensor that a statement uses, or that the running model was called with."""

    name: str
    shape: Shape
    dtype: _Dtype | None = None
    is_weight: bool = False
    is_new: bool = False  # It is the shape that a call such as torch.zeros was given.


class Statement(SourceLine, frozen=True):
    """A line that was running at the failure, with the tensors that it names."""

    function: str = ""
    is_users: bool = False
    operands: tuple[Operand, ...] = ()


class Failure(Struct, frozen=True):
    """The state of the process at an out-of-memory error."""

    time_ns: _Large
    grad_enabled: bool
    autocast: _Dtype | None = None
    node: Statement | None = None  # The node of the graph that backward was running.
    backward_follows: bool | None = None
    statements: tuple[Statement, ...] = ()  # The innermost comes first.


class WalkedModel(Struct, frozen=True):
    path: str
    kind: str
    is_running: bool = False
    training: bool = True
    checkpointing: bool = False


class WalkedOptimizer(Struct, frozen=True):
    path: str
    kind: str
    steps: tuple[str, ...] = ()  # The paths of its models.


class WalkedHolder(Struct, frozen=True):
    """A variable or an attribute that keeps blocks alive. `path` is the Python expression that reaches it."""

    path: str
    variable: str
    function: str | None = None
    holds: str = holder_kinds.TENSORS
    role: str | None = None
    reach: str = holder_kinds.NAMED
    is_users: bool = False
    is_in_model: bool = False
    is_in_traceback: bool = False
    # The rest are found for large holders only.
    is_cache: bool = False
    also: str | None = None
    cycle: str | None = None
    unused_variables: tuple[str, ...] = ()
    added_at: tuple[SourceLine, ...] = ()
    backward_at: SourceLine | None = None

    @property
    def adding_lines(self) -> str | None:
        return "; or ".join(map(str, self.added_at)) or None


class WalkedBlock(Struct, frozen=True):
    """One live block of device memory, and the holder that it is counted under."""

    address: _Large
    bytes: _Count
    holder: _Count  # Its position among the walk's holders.
    shape: Shape | None = None
    dtype: _Dtype | None = None
    used_bytes: _Large | None = None
    path: str | None = None
    layer: Annotated[str, Meta(max_length=200)] | None = None
    is_shared: bool = False
    is_unused: bool = False
    trains_nothing: bool = False


class Walk(Struct, frozen=True):
    """One walk of the process, for one device."""

    device: str
    time_ns: _Large
    occasion: str = ""
    stopped_by: str | None = None
    objects: _Count = 0
    holders: tuple[WalkedHolder, ...] = ()
    blocks: tuple[WalkedBlock, ...] = ()
    models: tuple[WalkedModel, ...] = ()
    optimizers: tuple[WalkedOptimizer, ...] = ()
    inputs: tuple[Operand, ...] = ()
    failure: Failure | None = None

    def __post_init__(self) -> None:
        if any(block.holder >= len(self.holders) for block in self.blocks):
            raise ValueError("a block's holder is not listed")

    @property
    def running_model(self) -> WalkedModel | None:
        return next((model for model in self.models if model.is_running), None)
