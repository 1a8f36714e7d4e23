import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

import tracekit
from tests.builders import BUILD, FIXTURES, MIB, Snapshot
from tracekit.evidence.job import JobFacts
from tracekit.parsers.bounds import Bounds
from tracekit.runs import workers
from tracekit.runs.per_rank import RankTask

RANKS = 12


@pytest.fixture
def folder(tmp_path):
    ranks = tmp_path / "ranks"
    ranks.mkdir()
    for rank in range(RANKS):
        snapshot = Snapshot()
        snapshot.alloc(10 * MIB, BUILD)
        snapshot.train_step((100 + rank) * MIB)
        snapshot.save(ranks, f"rank{rank}.pickle")
    return ranks


def tasks(folder, count):
    return [
        RankTask((folder / f"rank{rank}.pickle",), rank, folder, JobFacts(), (), (), Bounds.from_environment())
        for rank in range(count)
    ]


class Fatal:
    """A folder that ends the process which looks into it, as the kernel ends one that takes too much memory."""

    def __truediv__(self, _):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_rank_that_kills_its_worker_is_the_only_one_lost(folder):
    todo = tasks(folder, 4)
    todo[1] = replace(todo[1], folder=Fatal())
    summaries = workers.Workers(jobs=2).summarise(todo, lambda _: None)
    assert [[device.rank for device in summary.devices] for summary in summaries] == [[0], [], [2], [3]]
    assert "killed" in summaries[1].errors[0].cause


def test_an_unexpected_error_in_one_rank_is_reported_as_that_ranks(folder):
    todo = tasks(folder, 2)
    first, second = workers.Workers(jobs=1).summarise([replace(todo[0], folder=None), todo[1]], lambda _: None)
    assert "TypeError" in first.errors[0].cause
    assert second.devices[0].rank == 1


@pytest.fixture
def cluster(tmp_path):
    """A scheduler and two worker processes on loopback, in another working folder than the driver."""
    distributed = pytest.importorskip("distributed")
    # The scheduler takes any free port, and writes its address here.
    contact = str(tmp_path / "scheduler.json")
    environment = os.environ | {"PYTHONPATH": str(FIXTURES.parent)}
    with ExitStack() as stack:

        def start(role, *arguments):
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *arguments]
            command += ["--host", "127.0.0.1", "--scheduler-file", contact]
            command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            process = stack.enter_context(
                subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        options = ("--nthreads", "1", "--no-nanny", "--local-directory", str(tmp_path))
        processes = [start("worker", *options) for _ in range(2)]
        with distributed.Client(scheduler_file=contact, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        yield address, processes


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_midway_gives_the_local_answer(cluster, folder, monkeypatch, cli):
    address, (victim, survivor) = cluster
    (folder / "rank5.pickle").write_bytes(b"\x80\x04broken")
    monkeypatch.chdir(folder.parent)
    local = cli("analyze", folder.name, "--json", "--jobs", 1).stdout
    summarise, finished = workers.Workers.summarise, []

    def killing_midway(self, todo, done):
        def after(task):
            finished.append(task)
            if len(finished) == 2:
                victim.kill()
            done(task)

        return summarise(self, todo, after)

    monkeypatch.setattr(workers.Workers, "summarise", killing_midway)
    assert cli("analyze", folder.name, "--json", "--scheduler", address).stdout == local
    assert (victim.wait(10), survivor.poll(), len(finished)) == (-signal.SIGKILL, None, RANKS)
    assert len(json.loads(local)["devices"]) == RANKS - 1


@pytest.mark.slow
def test_a_scheduler_that_does_not_answer_is_refused(folder, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(tracekit.TracekitError, match="no Dask scheduler answers"):
            tracekit.analyze(folder, scheduler=f"tcp://127.0.0.1:{unheard.getsockname()[1]}")


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(tracekit.TracekitError, match="dask extra"):
        tracekit.analyze(folder, scheduler="unused")
