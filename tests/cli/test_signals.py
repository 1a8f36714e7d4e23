"""A command that is told to end leaves no worker and no temporary folder."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.builders import FIXTURES

# The driver stops once a rank is done, so that the signal finds the workers alive and the archive unpacked.
DRIVER = """
import time, tracekit.cli, tracekit.runs.workers as workers
def wait(_):
    print("ready", flush=True)
    time.sleep(300)
summarise = workers.Workers.summarise
workers.Workers.summarise = lambda self, tasks, done: summarise(self, tasks, wait)
tracekit.cli.main()
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_the_workers_end_with_the_driver(tmp_path, name):
    archive = shutil.make_archive(tmp_path / "run", "tar", FIXTURES / "zero2-ranks")
    (temporary := tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER, "analyze", archive, "--jobs", "2"],
        cwd=FIXTURES.parent,
        env=os.environ | {"TMPDIR": str(temporary)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as driver:
        try:
            assert driver.stdout.readline() == b"ready\n"
            assert len(list(temporary.iterdir())) == 1
            driver.send_signal(getattr(signal, name))
            # The pipes close only when every worker, which inherited them, has ended.
            output, errors = driver.communicate(timeout=120)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)
            raise
    assert output == b""
    if name == "SIGTERM":
        assert (driver.returncode, errors, list(temporary.iterdir())) == (143, b"", [])
