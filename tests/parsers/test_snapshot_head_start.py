"""A snapshot that a second process unpickles. It needs a process of its own, in which polars is not loaded yet."""

import gzip
import json
import subprocess
import sys

import pytest

import tracekit
from tests.builders import FIXTURES
from tests.files import write

pytestmark = pytest.mark.slow

PICKLE = gzip.decompress((FIXTURES / "oom-logits/rank0.snapshot.pickle.gz").read_bytes())
BEGIN = """
import pathlib, sys
import tracekit.parsers.snapshot.pieces
from tracekit.parsers.snapshot import head_start
head_start._LEAST_BYTES = 1
head_start.SNAPSHOT_HEAD_START.begin([pathlib.Path(sys.argv[1])])
from tracekit.cli import main
from tracekit.parsers.snapshot import reader
"""


def analyze_with_head_start(path, then=""):
    code = f"{BEGIN}{then}\nmain(['analyze', sys.argv[1], '--json'])"
    return subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, timeout=120, check=False)


def test_the_answer_is_the_same_and_the_file_is_read_once(tmp_path):
    write(tmp_path, PICKLE)
    result = analyze_with_head_start(tmp_path, "del reader.load_snapshot")
    assert (result.stderr, json.loads(result.stdout)) == ("", tracekit.analyze(tmp_path).to_dict())


def test_a_damaged_file_gets_the_usual_refusal_and_nothing_else(tmp_path, cli):
    path = write(tmp_path, PICKLE[: len(PICKLE) // 2])
    result = analyze_with_head_start(path)
    assert (result.returncode, result.stderr) == (2, cli("analyze", path).stderr)


def test_a_second_process_that_is_killed_costs_only_time(tmp_path):
    kill = "import multiprocessing\nfor child in multiprocessing.active_children(): child.kill()"
    path = write(tmp_path, PICKLE)
    assert json.loads(analyze_with_head_start(path, kill).stdout) == tracekit.analyze(path).to_dict()
