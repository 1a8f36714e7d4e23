"""What to record, as it travels from the command to the job's processes."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass

# DeepSpeed's launcher passes variables that begin with PYTHON on to other machines.
VARIABLE = "PYTHON_TRACEKIT_RECORD"


@dataclass(frozen=True)
class Options:
    folder: str
    steps: int = 3
    stacks: bool = False
    max_entries: int = 500_000

    def encoded(self) -> str:
        return json.dumps(asdict(self)).encode().hex()  # remote shells would split anything else

    @classmethod
    def from_environment(cls) -> Options | None:
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(bytes.fromhex(text))) if text else None
