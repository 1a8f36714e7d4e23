"""Runs the checks that need no torch under each release of Python that is installed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.record.jobs import HANG_SECONDS

REPOSITORY = Path(__file__).parents[3]
RELEASES = sorted({"3.10", "3.11", "3.12", "3.13", "{}.{}".format(*sys.version_info)})


def candidates(release):
    yield sys.executable
    yield shutil.which(f"python{release}")
    if shutil.which("pyenv"):
        root = subprocess.run(["pyenv", "root"], capture_output=True, text=True).stdout.strip()
        yield from Path(root).glob(f"versions/{release}.*/bin/python")


def is_release(python, release):
    """pyenv puts a stand-in on the PATH for each release, which fails unless that release is selected."""
    return subprocess.run([python, "--version"], capture_output=True, text=True).stdout.startswith(f"Python {release}.")


@pytest.mark.parametrize("release", RELEASES)
def test_frames_and_references_are_read_without_harm(release):
    python = next((python for python in candidates(release) if python and is_release(python, release)), None)
    if python is None:
        pytest.skip(f"Python {release} is not installed.")
    # With -S, only the standard library can be imported.
    command = [python, "-S", "-B", "-W", "error", "-m", "unittest", "tests.record.holders.without_torch"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert done.returncode == 0, done.stderr
