"""`tracekit record` puts this folder on PYTHONPATH, so every Python process of the job runs this file first.

The job has its own environment, where tracekit need not be installed.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def _run(name: str, spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


try:
    # By its path: adding its folder to sys.path would expose the rest of tracekit's environment to the job.
    _run("tracekit", importlib.util.spec_from_file_location("tracekit", _HERE.parent.parent / "__init__.py"))
    importlib.import_module("tracekit.record.attach").when_torch_is_imported()
except Exception as error:
    print(f"tracekit: not recording ({error!r})", file=sys.stderr)

# The environment's own sitecustomize, which this one hides.
_run(
    "sitecustomize",
    importlib.machinery.PathFinder.find_spec("sitecustomize", [p for p in sys.path if Path(p) != _HERE]),
)
