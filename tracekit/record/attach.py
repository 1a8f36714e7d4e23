"""How the recorder gets into the job's processes: in environment variables, which multi-node launchers must pass on.

Every Python process of the job imports this as it starts, so it must be quick and must not import torch.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from tracekit.record.options import STARTUP_FOLDER, VARIABLE, RecorderOptions
from tracekit.record.patches import Patches, when_imported
from tracekit.record.progress import Progress, report_progress

_UNBUFFERED = "PYTHONUNBUFFERED"


def when_torch_is_imported() -> None:
    """Starts the recorder once this process has imported torch. A process that never does is left alone."""
    options = RecorderOptions.from_environment()
    if options is None:
        return

    def start(_: ModuleType) -> None:
        from tracekit.record.recorder import record_this_process

        report_progress(options, Progress.IMPORTED_TORCH)
        record_this_process(options)

    report_progress(options, Progress.STARTED_PYTHON)
    follow_multinode_launchers(options)
    when_imported("torch", start)


def with_recorder(environment: Mapping[str, str], options: RecorderOptions) -> dict[str, str]:
    """Returns the environment in which to start the job."""
    changed = dict(environment)
    changed["PYTHONPATH"] = _with_startup_folder(environment.get("PYTHONPATH", ""))
    if _UNBUFFERED not in environment:
        # The job's output is a pipe now, which Python would hold back.
        changed[_UNBUFFERED] = "1"
        options = replace(options, sets_unbuffered=True)
    changed[VARIABLE] = options.encoded()
    return changed


def without_recorder(environment: Mapping[str, str], options: RecorderOptions) -> dict[str, str]:
    """Returns the environment as it would be without `tracekit record`."""
    restored = dict(environment)
    restored.pop(VARIABLE, None)
    if options.sets_unbuffered:
        restored.pop(_UNBUFFERED, None)
    paths = [path for path in restored.pop("PYTHONPATH", "").split(os.pathsep) if path != STARTUP_FOLDER]
    if any(paths):
        restored["PYTHONPATH"] = os.pathsep.join(paths)
    return restored


def _with_startup_folder(search_path: str) -> str:
    if not search_path:
        return STARTUP_FOLDER
    if STARTUP_FOLDER in search_path.split(os.pathsep):
        return search_path
    return STARTUP_FOLDER + os.pathsep + search_path


def follow_multinode_launchers(options: RecorderOptions) -> None:
    """Keeps the recorder out of `.deepspeed_env`, and still lets it reach the other machines.

    accelerate appends its whole environment to that file, where it would record every later job too. DeepSpeed's
    launcher then prefers the file's PYTHONPATH to its own, so the recorder is put back as the variable is exported.
    """
    patches = Patches()

    def lines_without_recorder(convert: Callable[..., Any], current_env: Mapping[str, str]) -> Any:
        return convert(without_recorder(current_env, options))

    def export_with_recorder(add_export: Callable[..., Any], runner: object, key: str, var: str) -> Any:
        if key.strip() == "PYTHONPATH":
            var = _with_startup_folder(var.strip())
        return add_export(runner, key, var)

    def patch_accelerate(module: ModuleType) -> None:
        patches.wrap(module, "convert_dict_to_env_variables", lines_without_recorder)

    def patch_deepspeed(module: ModuleType) -> None:
        patches.wrap(module.MultiNodeRunner, "add_export", export_with_recorder)

    patches.when_imported("accelerate.utils.environment", patch_accelerate)
    patches.when_imported("deepspeed.launcher.multinode_runner", patch_deepspeed)
