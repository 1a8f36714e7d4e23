"""The frames that stacks are made of."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

NO_STACK = 0  # This is the number of the empty stack.
# This stands for the site of a block that backward made, or that is older than the capture.
NO_SITE = "(no Python stack)"


class Kind(Enum):
    """What a frame stands for."""

    PYTHON = "python"
    NATIVE = "native"  # C++, or anything else that is neither Python nor an operator.
    OPERATOR = "operator"
    MODULE = "module"
    ANNOTATION = "annotation"


class Frame(NamedTuple):
    kind: Kind
    name: str
    file: str = ""
    line: int = 0
    # This marks an operator that ran while autograd was recording. Backward's own operators do not.
    tracked: bool = False

    def call(self) -> str:
        """Returns "path:function" for a Python frame, which is what the frameworks' patterns of calls match."""
        return f"{self.file}:{self.name}" if self.kind is Kind.PYTHON else ""

    def place(self) -> str:
        """Returns the file's name and the line, such as "model.py:24"."""
        name = self.file.rsplit("/", 1)[-1]
        return f"{name}:{self.line}" if self.line else name
