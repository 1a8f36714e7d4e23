"""A run's folder as people keep it: with scripts, reports, several configs, and ranks that went missing."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import zlib

import pytest

import tracekit
from tests.builders import BUILD, FIXTURES, GIB, MIB, Snapshot, config, first_device, notes, oom_log
from tracekit.inputs.by_rank import sort_inputs
from tracekit.parsers.bounds import Bounds

MESSAGE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity of 8 GiB"
SHELL = "#!/bin/bash\n#SBATCH --time=01:00:00\n# exit code 137 means no RAM\ndeepspeed train.py\n"
NOT_EVIDENCE = {
    "handler": 'try:\n    step()\nexcept RuntimeError as e:\n    skip("CUDA error: out of memory" in str(e))\n',
    "docstring": f'"""Reproduces:\n\n{MESSAGE}\n"""\nimport torch\n',
    "magics": '%pip install torch\nif "CUDA error: out of memory" in text:\n    skip()\n',
    "shell": SHELL,
    "no shebang": 'python train.py\ngrep -q "oom-kill event" log && echo exit code 137\n',
    "commented error": f"#!/bin/sh\n# {MESSAGE}\npython train.py\n",
    "C++": '#include <cuda.h>\nvoid f() {\n  fail("CUDA error: out of memory");\n}\n',
    "YAML": "kind: Job\nspec:\n  backoffLimit: 2  # exit code 137 is retried\n",
    "README": "# My run\n\nIf it ends with exit code 137, ask for more RAM.\n",
    "notebook": json.dumps({"cells": [{"outputs": [{"text": [MESSAGE]}]}], "nbformat": 4}, indent=1)[:-9],
}


def ranks(folder, *numbers):
    for rank in numbers:
        snapshot = Snapshot()
        snapshot.alloc(10 * MIB, BUILD)
        snapshot.train_step(100 * MIB)
        snapshot.save(folder, f"rank{rank}.pickle")


def answer(*paths):
    report = tracekit.analyze(*paths, jobs=1).to_dict()
    return report["devices"], report["findings"]


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("kind", NOT_EVIDENCE)
def test_scripts_change_nothing_in_a_folder_or_a_pattern(tmp_path, kind, encoding):
    ranks(tmp_path, 0)
    clean = answer(tmp_path)
    (tmp_path / "job.log").write_text(NOT_EVIDENCE[kind], encoding)
    assert answer(tmp_path) == answer(*tmp_path.iterdir()) == clean
    assert "of other kinds: job.log" in notes(tracekit.analyze(tmp_path))


@pytest.mark.parametrize(
    "text",
    [
        SHELL + MESSAGE,
        SHELL + "/var/spool/job: line 4: 4242 Killed deepspeed train.py\n",
        f"# It fails\n```\n{MESSAGE}\n```\n",
        "{'loss': 1.5}\nloss = 2.5\nKilled\n",
        "import torch\nRuntimeError: CUDA error: out of memory\n",
        f"{MESSAGE}\n\nOut of memory\n  Do           lower the micro-batch\n",
    ],
)
def test_a_log_that_quotes_a_script_or_a_report_is_a_log(tmp_path, text):
    (tmp_path / "train.py").write_text(text)
    assert any(finding["code"] in ("out-of-memory", "host-oom-kill") for finding in answer(tmp_path)[1])


@pytest.mark.parametrize("log", ["RuntimeError: CUDA error: out of memory", "slurmstepd: Detected 1 oom-kill event"])
@pytest.mark.slow
def test_what_tracekit_wrote_changes_nothing(tmp_path, cli, log):
    (failed := tmp_path / "failed.log").write_text(log)
    (run := tmp_path / "run").mkdir()
    ranks(run, 0)
    clean = answer(run)
    (run / "screen").write_text(cli("analyze", failed, "--html", run / "a.html", "--plot", run / "a.svg").stdout)
    (run / "json").write_text(cli("analyze", failed, "--json").stdout)
    (run / "markdown").write_text(cli("diff", run / "rank0.pickle", failed, "--markdown").stdout)
    for name in ("t.csv", "t.parquet"):
        cli("export", failed, "--table", "findings", "-o", run / name)
    cli("export", run / "rank0.pickle", "--perfetto", "-o", run / "perfetto.json")
    assert answer(run) == answer(*run.iterdir()) == clean
    assert "Left out" not in notes(tracekit.analyze(run))


def two_configs(folder):
    (folder / "a.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    return folder / "a.json", config(folder, stage=2)


def test_configs_that_disagree_are_both_named_until_one_is_chosen(tmp_path):
    _, second = two_configs(tmp_path)
    with pytest.raises(tracekit.TracekitError, match=r"a.json: zero_optimization.stage is 3 here and 2 in \S+ds.json"):
        sort_inputs([tmp_path], Bounds())
    inputs = sort_inputs([tmp_path, second], Bounds())
    assert inputs.facts.config.stage == 2
    assert "ds.json, not a.json" in str(inputs.notes[0])


def test_the_log_decides_between_configs(tmp_path):
    two_configs(tmp_path)
    (tmp_path / "log").write_text(
        '[INFO] [config.py:9:print] json = {\n"train_batch_size": 8,\n"zero_optimization": {"stage": 2}\n}\n'
    )
    assert sort_inputs([tmp_path], Bounds()).facts.config.path.name == "ds.json"


def test_a_config_from_after_the_job_counts_only_if_it_is_named(tmp_path):
    later, own = two_configs(tmp_path)
    hour_ago = later.stat().st_mtime - 3600
    for path in (own, oom_log(tmp_path)):
        os.utime(path, (hour_ago, hour_ago))
    assert sort_inputs([tmp_path], Bounds()).facts.config.path == own
    assert sort_inputs([tmp_path, later], Bounds()).facts.config.path == later


@pytest.mark.slow
def test_writing_a_config_into_the_folder_changes_no_answer(tmp_path, cli):
    for name in ("rank0.snapshot.pickle.gz", "ds_config.json"):
        os.utime(shutil.copy(FIXTURES / "zero2-ranks" / name, tmp_path), (0, 0))
    clean = answer(tmp_path)
    for _ in range(2):
        assert cli("whatif", tmp_path, "--set", "zero_stage=3", "--write-config", tmp_path / "a.json").exit_code == 0
    assert json.loads((tmp_path / "a.json").read_text())["zero_optimization"]["stage"] == 3
    assert answer(tmp_path) == clean


def test_a_written_config_is_not_left_alone_with_the_captures(tmp_path, cli):
    shutil.copy(FIXTURES / "zero2-ranks/rank0.snapshot.pickle.gz", tmp_path)
    own = FIXTURES / "zero2-ranks/ds_config.json"
    done = cli("whatif", tmp_path, own, "--set", "zero_stage=3", "--write-config", tmp_path / "a.json")
    assert (done.exit_code, (tmp_path / "a.json").exists()) == (2, False)


@pytest.mark.parametrize("harm", ["cut", "zeros", "dangling", "missing"])
@pytest.mark.slow
def test_every_command_tells_of_a_lost_rank(tmp_path, cli, harm):
    (run := tmp_path / "run").mkdir()
    ranks(run, 0, 2)
    if harm == "dangling":
        (run / "rank1.pickle").symlink_to("gone")
    elif harm != "missing":
        (run / "rank1.pickle").write_bytes(b"\x80\x04" if harm == "cut" else bytes(500))
    wanted = "no capture of rank 1." if harm == "missing" else "rank1.pickle:"
    for command in (["analyze"], ["whatif"], ["diff", run], ["export", "--table", "ranks", "-o", tmp_path / "t.csv"]):
        for paths in ([run], [run] if command[0] == "diff" else list(run.iterdir())):
            result = cli(*command, *paths, "--jobs", 1)
            assert result.exit_code == 0
            assert wanted in " ".join(result.output.split())


def test_the_last_ranks_are_missed_where_the_job_states_their_number(tmp_path):
    ranks(tmp_path, 0, 1)
    assert "no capture" not in notes(tracekit.analyze(tmp_path, jobs=1))
    (tmp_path / "log").write_text("dist_world_size=8\n")
    assert "no capture of ranks 2, 3, 4, 5 and 2 more." in notes(tracekit.analyze(tmp_path, jobs=1))


def test_captures_in_a_subfolder_are_pointed_out(tmp_path):
    ranks(tmp_path, 0)
    (tmp_path / "node1").mkdir()
    ranks(tmp_path / "node1", 8)
    assert "node1 were not read" in notes(tracekit.analyze(tmp_path))


@pytest.mark.parametrize("steps", [0, 30_000])
@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, bz2.compress])
def test_a_compressed_log_cut_short_keeps_its_error(tmp_path, compress, steps):
    oom_log(tmp_path)
    text = b"".join(b"step %d\n" % step for step in range(steps)) + (tmp_path / "job.log").read_bytes()
    (tmp_path / "job.log").write_bytes(compress(text)[:-4])
    analysis = tracekit.analyze(tmp_path)
    assert first_device(analysis)["oom"]["request_bytes"] == GIB
    assert "job.log is truncated" in notes(analysis)


def test_a_log_cut_before_its_error_is_refused_as_truncated(tmp_path):
    packer = zlib.compressobj(wbits=31)
    (tmp_path / "log").write_bytes(packer.compress(b"step 1\n") + packer.flush(zlib.Z_SYNC_FLUSH))
    with pytest.raises(tracekit.TracekitError, match="truncated"):
        tracekit.analyze(tmp_path / "log")


@pytest.mark.parametrize("compress", [gzip.compress, bytes])
def test_a_log_past_its_limit_is_refused_before_a_line_is_read(tmp_path, monkeypatch, compress):
    (tmp_path / "log").write_bytes(compress(b"x\n" * 2 * MIB))
    monkeypatch.setenv("TRACEKIT_MAX_SIZE", "3MiB")
    monkeypatch.setattr("tracekit.parsers.log.reader.read_log", lambda *_: pytest.fail("its lines were read"))
    with pytest.raises(tracekit.TracekitError, match="TRACEKIT_MAX_SIZE"):
        tracekit.analyze(tmp_path / "log")


@pytest.mark.parametrize("name", ["rank2.log", "rank2.log.gz", "rank2.jsonl"])
def test_an_empty_log_is_no_lost_capture(tmp_path, name):
    ranks(tmp_path, 0)
    (tmp_path / name).touch()
    assert "no capture" not in notes(tracekit.analyze(tmp_path))


def test_a_rank_is_missed_below_a_damaged_one(tmp_path):
    ranks(tmp_path, 0)
    (tmp_path / "rank2.pickle").symlink_to("gone")
    assert "no capture of rank 1." in notes(tracekit.analyze(tmp_path))
