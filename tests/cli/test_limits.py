"""What a small file may ask of the machine, and how a run ends when the machine says no."""

import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tracekit
from tests import hostile
from tests.builders import FIXTURES, Snapshot, Trace, first_device
from tests.files import analyze
from tracekit.report.files import writing

ROOT = Path(__file__).parents[2]
CAPTURE = FIXTURES / "mlp-plain/rank0.snapshot.pickle.gz"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and devices")


def python(*arguments, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, text=True, timeout=300, **streams | options)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """From a process of limited memory, so that a guard that fails costs only that process."""
    done = python(
        "-m", "tests.hostile", tmp_path_factory.mktemp("hostile"), env=os.environ | {"POLARS_MAX_THREADS": "2"}
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("name", hostile.CASES)
def test_a_small_file_cannot_take_the_machine(outcomes, name):
    expected = hostile.CASES[name][1]
    assert outcomes[name] == expected if expected == hostile.READ else expected in outcomes[name]


def long_event():
    trace = Trace()
    trace.alloc(512, "x" * 3_000_000)
    return trace.text()


def deep_pickle():
    snapshot, nested = Snapshot(), ()
    snapshot.alloc(512)
    for _ in range(50):
        nested = (nested,)
    return pickle.dumps(snapshot.document() | {"mine": nested})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "low", "high", "make"),
    [
        ("TRACEKIT_MAX_SIZE", "1MiB", "1GiB", long_event),
        ("TRACEKIT_MAX_EVENT_SIZE", "1MiB", "4MiB", long_event),
        ("TRACEKIT_MAX_DEPTH", "10", "100", deep_pickle),
    ],
)
def test_a_refusal_names_the_variable_that_lifts_it(tmp_path, monkeypatch, variable, low, high, make):
    for value in (low, "lots"):
        monkeypatch.setenv(variable, value)
        with pytest.raises(tracekit.TracekitError, match=variable):
            analyze(tmp_path, make())
    monkeypatch.setenv(variable, high)
    assert first_device(analyze(tmp_path, make()))["peak"]["bytes"] == 512


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = python("-m", "tracekit", "explain", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@linux_only
def test_standard_output_on_a_full_disk():
    with Path("/dev/full").open("w") as full:
        done = python("-m", "tracekit", "explain", stdout=full)
        assert python("-m", "tracekit", "explain", stdout=full, stderr=full).returncode == 2
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left" in done.stderr


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_a_write_that_fails_leaves_the_old_file(tmp_path, name):
    (output := tmp_path / name).write_text("rank,device,old")
    code = "import resource as r, tracekit.cli; r.setrlimit(r.RLIMIT_FSIZE, (999, 999)); tracekit.cli.main()"
    done = python("-B", "-c", code, "export", CAPTURE, "--table", "allocations", "-o", output)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"{name}: cannot be written" in done.stderr
    assert (list(tmp_path.iterdir()), output.read_text()) == ([output], "rank,device,old")


def test_ctrl_c_while_writing_leaves_no_file(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("polars.DataFrame.write_csv", lambda *_, **__: signal.default_int_handler(signal.SIGINT, None))
    result = cli("export", CAPTURE, "--table", "allocations", "-o", tmp_path / "table.csv")
    assert (result.exit_code, result.output, list(tmp_path.iterdir())) == (130, "", [])


def test_writing_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "link").symlink_to("target")
    with writing(tmp_path / "link") as file:
        file.write(b"new")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "target").read_text()) == (True, "new")
