"""Names the GPU memory of PyTorch and DeepSpeed runs, and explains their out-of-memory errors.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from tracekit._version import __version__
from tracekit.errors import TracekitError

if TYPE_CHECKING:
    from tracekit.api.analysis import Analysis, analyze, tune
    from tracekit.api.diff import Diff, diff
    from tracekit.api.holders import Holders, holders
    from tracekit.api.planning import Plan, plan
    from tracekit.api.predictions import Prediction, Tuning
    from tracekit.record.graph_profile import GraphProfile
    from tracekit.record.public import profile_graph, recording
    from tracekit.rules.custom import Rule

__all__ = [
    "Analysis",
    "Diff",
    "GraphProfile",
    "Holders",
    "Plan",
    "Prediction",
    "Rule",
    "TracekitError",
    "Tuning",
    "__version__",
    "analyze",
    "diff",
    "holders",
    "plan",
    "profile_graph",
    "recording",
    "tune",
]

# Imported on first use: `tracekit --help` need not wait for polars, and a training job never imports it.
_LAZY = {
    "Analysis": "api.analysis",
    "analyze": "api.analysis",
    "Diff": "api.diff",
    "diff": "api.diff",
    "GraphProfile": "record.graph_profile",
    "profile_graph": "record.public",
    "Holders": "api.holders",
    "holders": "api.holders",
    "Plan": "api.planning",
    "plan": "api.planning",
    "Prediction": "api.predictions",
    "recording": "record.public",
    "Rule": "rules.custom",
    "tune": "api.analysis",
    "Tuning": "api.predictions",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'tracekit' has no attribute {name!r}")
        return getattr(import_module(f"tracekit.{_LAZY[name]}"), name)
