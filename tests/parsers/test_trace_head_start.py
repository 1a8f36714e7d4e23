"""A trace that a second process decodes. It needs a process of its own, in which polars is not loaded yet."""

import gzip
import json
import subprocess
import sys

import pytest

import tracekit
from tests.builders import FIXTURES
from tests.files import write

pytestmark = pytest.mark.slow

TRACE = gzip.decompress((FIXTURES / "mlp-plain/rank0.trace.json.gz").read_bytes())
BEGIN = """
import pathlib, sys
import tracekit.parsers.trace.pieces
from tracekit.parsers.trace import head_start, tables
head_start._LEAST_BYTES, tables._ROWS_AT_ONCE = 1, 100
head_start.TRACE_HEAD_START.begin([path := pathlib.Path(sys.argv[1])])
from tracekit.cli import main
from tracekit.parsers.trace import reader
"""
ANALYZE = "main(['analyze', sys.argv[1], '--json'])"


def with_head_start(path, *lines):
    code = BEGIN + "\n".join(lines)
    return subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize("content", [TRACE, TRACE[: len(TRACE) // 2]], ids=["whole", "truncated"])
def test_the_answer_is_the_same_and_the_file_is_decoded_once(tmp_path, content):
    write(tmp_path, content)
    result = with_head_start(tmp_path, "del reader.pieces_of", ANALYZE)
    assert (result.stderr, json.loads(result.stdout)) == ("", tracekit.analyze(tmp_path).to_dict())


def test_a_damaged_file_gets_the_usual_refusal_and_nothing_else(tmp_path, cli):
    packed = gzip.compress(TRACE)
    path = write(tmp_path, packed[:-8] + bytes(8))
    result = with_head_start(path, ANALYZE)
    assert (result.returncode, result.stderr) == (2, cli("analyze", path).stderr)


def test_a_second_process_that_is_killed_costs_only_time(tmp_path):
    kill = "import multiprocessing; (child,) = multiprocessing.active_children(); child.kill()"
    path = write(tmp_path, TRACE)
    assert json.loads(with_head_start(path, kill, ANALYZE).stdout) == tracekit.analyze(path).to_dict()


def test_progress_counts_each_byte_once(tmp_path):
    count = (
        "from tracekit.runs.load import load_run; steps = []",
        "load_run([path], progress=lambda _, size: steps.append(size)); print(sum(steps))",
    )
    assert int(with_head_start(write(tmp_path, TRACE), *count).stdout) == len(TRACE)


def test_several_traces_are_left_to_the_workers(tmp_path):
    for name in ("rank0.json", "rank1.json"):
        (tmp_path / name).write_bytes(TRACE)
    assert with_head_start(tmp_path, "print(head_start.TRACE_HEAD_START._started)").stdout == "{}\n"
