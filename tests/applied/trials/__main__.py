"""Runs the trials of some modules on the wordings in a folder: python -m tests.applied.trials FOLDER MODULE..."""

import faulthandler
import gc
import json
import os
import sys
import time
import traceback
from importlib import import_module
from itertools import product
from pathlib import Path

from tests.applied.trials.harness import TRIALS, Line

# A rank that fails alone leaves the other waiting. The limit is chosen to allow for compiling DeepSpeed's CPU Adam.
_LIMIT_SECONDS = 600


def outcome(trial, fix, texts, model):
    lines, started, error = [Line(text) for text in texts], time.monotonic(), None
    print(f"trying {fix} on {model}", flush=True)
    faulthandler.dump_traceback_later(_LIMIT_SECONDS, exit=True)
    try:
        trial.function(model, *lines)
    except Exception:
        error = traceback.format_exc(limit=-6)
        print(error, flush=True)
    ran = [line.text for line in lines if line.was_run]
    seconds = round(time.monotonic() - started, 1)
    return {"fix": fix, "model": model and model.__name__, "ran": ran, "error": error, "seconds": seconds}


def main(folder, modules):
    if "RANK" in os.environ:
        import_module(f"{__package__}.ranks").join_ranks(folder)
    for module in modules:
        import_module(f"{__package__}.{module}")
    gc.freeze()  # DeepSpeed collects garbage often, which would walk all that the libraries have imported.
    wordings = json.loads((folder / "wordings.json").read_text())
    results = [
        outcome(trial, fix, texts, model)
        for trial in TRIALS
        for (fix, texts), model in product(wordings, trial.models)
        if fix in trial.fixes
    ]
    if os.environ.get("RANK", "0") == "0":
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
