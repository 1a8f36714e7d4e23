"""Names the GPU memory of PyTorch and DeepSpeed runs, and explains their out-of-memory errors.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from tracekit._version import __version__
from tracekit.errors import TracekitError

if TYPE_CHECKING:
    from tracekit.analysis import Analysis, analyze
    from tracekit.difference import Diff, diff
    from tracekit.prediction import Prediction
    from tracekit.record.public import GraphProfile, profile_graph, recording
    from tracekit.rules.categories.custom import Rule

__all__ = [
    "Analysis",
    "Diff",
    "GraphProfile",
    "Prediction",
    "Rule",
    "TracekitError",
    "__version__",
    "analyze",
    "diff",
    "profile_graph",
    "recording",
]

# Imported on first use: `tracekit --help` need not wait for polars, and a training job never imports it.
_LAZY = {
    "Analysis": "analysis",
    "analyze": "analysis",
    "Diff": "difference",
    "diff": "difference",
    "GraphProfile": "record.public",
    "profile_graph": "record.public",
    "Prediction": "prediction",
    "recording": "record.public",
    "Rule": "rules.categories.custom",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'tracekit' has no attribute {name!r}")
        return getattr(import_module(f"tracekit.{_LAZY[name]}"), name)
