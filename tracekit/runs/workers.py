"""Runs `analyze_rank` for each rank: in this process, in a pool of local processes, or on a Dask cluster."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tracekit._version import __version__
from tracekit.errors import TracekitError
from tracekit.runs.per_rank import LogLine, RankSummary, RankTask, analyze_rank

logger = logging.getLogger(__name__)
_PACKAGE_LOGGER = logging.getLogger("tracekit")

Done = Callable[[RankTask], None]

_CONNECT_SECONDS = 10
_WAIT_FOR_WORKERS_SECONDS = 60
# Each worker holds a whole rank, so a large machine's every core at once could exhaust its memory.
_MAX_DEFAULT_JOBS = 8
_ORPHAN_CHECK_SECONDS = 0.2  # This is chosen: soon enough for a pipeline that waits, and at no cost.
_MORE_MEMORY = "Analyse it alone, or with more memory"


@dataclass(frozen=True)
class Workers:
    """Where ranks are analysed: on the Dask `scheduler` if there is one, or else in up to `jobs` processes."""

    jobs: int | None = None
    scheduler: str | None = None
    temporary_folder: Path | None = None  # Some of the files are in it, so a cluster's workers must see it.

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise ValueError(f"jobs must be 1 or more, not {self.jobs}")

    def summarise(self, tasks: Sequence[RankTask], done: Done) -> list[RankSummary]:
        """Returns the summaries in the order of `tasks`, and calls `done` as each one ends."""
        if self.scheduler:
            summaries = _on_cluster(tasks, self.scheduler, done, self.temporary_folder)
        elif (jobs := min(len(tasks), self.jobs or min(_cores(), _MAX_DEFAULT_JOBS))) > 1:
            summaries = _in_pool(tasks, jobs, done)
        else:
            summaries = []
            for task in tasks:
                summaries.append(_summary_or_error(task))
                done(task)
        for summary in summaries:
            for line in summary.log:
                logging.getLogger(line.logger).log(line.level, "%s", line.text)
        return summaries


def _in_worker(task: RankTask, is_verbose: bool) -> RankSummary:
    """Runs in a worker. Nobody sees a worker's log, so under -v it goes back with the summary."""
    if not is_verbose:
        return _summary_or_error(task)
    collector = _LogCollector()
    _PACKAGE_LOGGER.setLevel(logging.DEBUG)
    _PACKAGE_LOGGER.addHandler(collector)
    try:
        return replace(_summary_or_error(task), log=collector.lines)
    finally:
        _PACKAGE_LOGGER.removeHandler(collector)


def _summary_or_error(task: RankTask) -> RankSummary:
    """Analyses one rank. Whatever goes wrong becomes that rank's error, and costs the others nothing."""
    import polars as pl

    try:
        summary, _ = analyze_rank(task)
    except MemoryError:
        return _failed(task, "there was not enough memory to read it", _MORE_MEMORY)
    except (Exception, pl.exceptions.PanicException) as error:
        logger.debug("reading %s failed", task.files[0], exc_info=True)
        cause = f"tracekit failed on it ({type(error).__name__}: {str(error)[:80]})"
        return _failed(task, cause, "Analyse it alone for the traceback, and report that")
    return summary


def _is_verbose() -> bool:
    return _PACKAGE_LOGGER.isEnabledFor(logging.DEBUG)


class _LogCollector(logging.Handler):
    """Keeps what is logged on the thread that made it."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[LogLine] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        # A Dask worker runs several ranks at once, each on a thread of its own.
        if record.thread == self._thread:
            self.lines.append(LogLine(record.name, record.levelno, self.format(record)))


def _cores() -> int:
    import loky

    return int(loky.cpu_count())  # unlike the standard library's, it respects a container's quota


def _in_pool(tasks: Sequence[RankTask], jobs: int, done: Done) -> list[RankSummary]:
    # Not multiprocessing: polars is unsafe under fork, and spawn would run a user's script again.
    import loky

    results: dict[int, RankSummary] = {}
    threads = {"POLARS_MAX_THREADS": os.environ.get("POLARS_MAX_THREADS", str(max(1, _cores() // jobs)))}
    while todo := [index for index in range(len(tasks)) if index not in results]:
        pool = loky.ProcessPoolExecutor(jobs, env=threads, initializer=_prepare_worker, initargs=(os.getpid(),))
        try:
            futures = {}
            with suppress(BrokenExecutor), _interrupts_blocked():
                for index in todo:
                    futures[pool.submit(_in_worker, tasks[index], _is_verbose())] = index
            for future in as_completed(futures):
                with suppress(BrokenExecutor):
                    results[futures[future]] = future.result()
                    done(tasks[futures[future]])
        finally:
            pool.shutdown(kill_workers=True)
        # A dead worker breaks the pool. One at a time, the first rank left is the one that killed it.
        if jobs == 1 and (left := [index for index in todo if index not in results]):
            results[left[0]] = _killed(tasks[left[0]])
        jobs = 1
    return [results[index] for index in range(len(tasks))]


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Blocks Ctrl-C while workers start. They inherit that, so it cannot reach one that is not yet ignoring it."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]) if os.name == "posix" else None
    try:
        yield
    finally:
        if earlier is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _prepare_worker(driver: int) -> None:
    """Leaves Ctrl-C to the driver, and ties the worker's life to the driver's."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        threading.Thread(target=_exit_when_orphaned, args=(driver,), daemon=True).start()


def _exit_when_orphaned(driver: int) -> None:
    """Ends the worker once it is an orphan. A driver that is killed, or a script that gets SIGTERM, tells nobody."""
    while os.getppid() == driver:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    os._exit(1)


def _on_cluster(tasks: Sequence[RankTask], address: str, done: Done, temporary: Path | None) -> list[RankSummary]:
    try:
        import distributed
    except ImportError as error:
        raise TracekitError(address, "Dask is not installed", "Install tracekit with its dask extra") from error
    remedy = "Start `dask scheduler` and `dask worker ADDRESS` where tracekit is installed and the files are visible"
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise TracekitError(address, f"no Dask scheduler answers ({str(error)[:80]})", remedy) from error
    with _dask_quiet(), client:
        try:
            client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_SECONDS)
        except (TimeoutError, distributed.TimeoutError) as error:
            raise TracekitError(address, "the scheduler has no workers", remedy) from error
        if set(client.run(_version_probe(), on_error="ignore").values()) - {__version__}:
            raise TracekitError(address, f"a worker lacks tracekit {__version__}", remedy)
        if temporary and not all(client.run(os.path.isdir, str(temporary)).values()):
            cause = "a worker cannot see the temporary folder that holds the input"
            raise TracekitError(address, cause, "Set TMPDIR to a folder that every machine shares")
        futures = {
            client.submit(_in_worker, task, _is_verbose(), pure=False): index for index, task in enumerate(tasks)
        }
        results: dict[int, RankSummary] = {}
        for future in distributed.as_completed(list(futures), loop=client.loop):  # type: ignore[no-untyped-call]
            index = futures.pop(future)
            try:
                results[index] = future.result()
            except distributed.KilledWorker:  # the scheduler has already tried it on other workers
                results[index] = _killed(tasks[index])
            except distributed.CancelledError as error:
                raise TracekitError(address, "the scheduler went away", "Start it again, and run again") from error
            future.release()
            done(tasks[index])
    return [results[index] for index in range(len(tasks))]


@contextmanager
def _dask_quiet() -> Iterator[None]:
    """Silences Dask's client, which logs a traceback when the scheduler goes. tracekit reports that itself."""
    dask_logger = logging.getLogger("distributed.client")
    earlier = dask_logger.level
    dask_logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        dask_logger.setLevel(earlier)


def _version_probe() -> Callable[[], str | None]:
    """Returns a function that gives a worker's version of tracekit, or None.

    It is nested so that it is pickled by value, and so runs where tracekit is missing too.
    """

    def ask() -> str | None:
        try:
            from tracekit._version import __version__ as installed
        except ImportError:
            return None
        return installed

    return ask


def _killed(task: RankTask) -> RankSummary:
    return _failed(task, "the process that read it was killed, probably for want of memory", _MORE_MEMORY)


def _failed(task: RankTask, cause: str, remedy: str) -> RankSummary:
    return RankSummary(errors=[TracekitError(path, cause, remedy) for path in task.files])
