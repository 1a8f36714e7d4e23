"""Writes down everything that one revision of tracekit says about some captures, for `tools/compare.py`.

It runs under whichever revision is on PYTHONPATH, so it uses the public interface alone.
"""

from __future__ import annotations

import hashlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl

import tracekit

_RUN_TABLES = ("allocations", "operators", "modules", "timeline", "steps", "ranks", "findings")
_DIFF_TABLES = ("categories", "sites", "parts", "operators")
# Between them, these reach every transformation that the predictor has.
_QUESTIONS: tuple[dict[str, Any], ...] = (
    {"capacity": "80GiB"},
    {"micro_batch": "2x", "checkpointing": True},
    {"zero_stage": 3, "world_size": 4, "gradient_accumulation_steps": 2},
    {"zero_stage": 2, "offload_optimizer": "cpu", "offload_param": "none", "reduce_bucket_size": 10**7},
    {
        "zero_stage": 3,
        "offload_optimizer": "nvme",
        "offload_param": "cpu",
        "pin_memory": False,
        "sub_group_size": 10**8,
    },
    {"zero_stage": 3, "stage3_max_reuse_distance": 0, "overlap_comm": False, "expandable_segments": True},
)
# Sums of floats depend on the order in which threads add them up.
_DECIMALS_COMPARED = 6


def answer(ask: Callable[[], Any], tables: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns the JSON, the screen and the tables of a result, or else its refusal."""
    try:
        result = ask()
        digests = {name: _digest(getattr(result, name)) for name in tables}
        return {"json": result.to_dict(), "screen": str(result), "tables": digests}
    except tracekit.TracekitError as error:
        return {"refusal": str(error)}
    except Exception as error:  # A crash is an answer to compare too, and the other captures must still be read.
        return {"crash": repr(error)}


def _digest(table: pl.DataFrame) -> dict[str, str]:
    """Returns the type, the length and a hash of each column."""
    table = table.with_columns(pl.col(pl.Float64).round(_DECIMALS_COMPARED))
    hashes = {name: hashlib.sha1(table.select(name).write_csv().encode()).hexdigest()[:8] for name in table.columns}
    return {name: f"{table.height} x {table.schema[name]} #{hashes[name]}" for name in table.columns}


def answers_on(paths: list[str], analyses: dict[tuple[str, ...], tracekit.Analysis], against: list[list[str]]) -> Any:
    """Analyses and tunes one run, asks it each question, and diffs it both ways with the runs in `against`."""

    def analysis_of(files: list[str]) -> tracekit.Analysis:
        if tuple(files) not in analyses:
            analyses[tuple(files)] = tracekit.analyze(*files, jobs=1)
        return analyses[tuple(files)]

    began = time.process_time()
    answers = {"analyze": answer(lambda: analysis_of(paths), _RUN_TABLES)}
    if "json" in answers["analyze"]:
        analysis = analysis_of(paths)
        for question in _QUESTIONS:
            name = " ".join(f"{key}={value}" for key, value in question.items())
            answers[f"whatif {name}"] = answer(lambda: analysis.whatif(**question))  # noqa: B023
        answers["tune"] = answer(lambda: analysis.tune(capacity="24GiB", host_ram="120GiB"))
        for other in against:
            answers[f"diff from {other[0]}"] = answer(lambda: tracekit.diff(analysis_of(other), analysis), _DIFF_TABLES)  # noqa: B023
            answers[f"diff to {other[0]}"] = answer(lambda: tracekit.diff(analysis, analysis_of(other)), _DIFF_TABLES)  # noqa: B023
    return {"answers": answers, "seconds": time.process_time() - began}


def main() -> None:
    """Reads a list of cases from standard input, and writes each one's answers to the file that it names."""
    cases = json.load(sys.stdin)
    analyses: dict[tuple[str, ...], tracekit.Analysis] = {}
    for number, case in enumerate(cases):
        Path(case["output"]).write_text(json.dumps(answers_on(case["paths"], analyses, case["against"])))
        # An analysis is large, so it is kept only while a later case will be compared with it.
        needed = {tuple(other) for later in cases[number + 1 :] for other in later["against"]}
        analyses = {paths: analysis for paths, analysis in analyses.items() if paths in needed}


if __name__ == "__main__":
    main()
