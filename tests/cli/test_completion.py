"""Tab completion, through the script that bash is told to load."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
eval "$(_TRACEKIT_COMPLETE=bash_source tracekit)"
compopt() { echo compopt "$@"; }
COMP_WORDS=(tracekit "$@") COMP_CWORD=$#
_tracekit_completion tracekit
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ana", ["analyze"]),
        ("analyze --fail", ["--fail-on"]),
        ("analyze run --fail-on out-", ["out-of-memory"]),
        ("analyze run --fail-on res", ["reserved="]),
        ("analyze run --fail-on reg", []),
        ("diff s3://bucket/a b --fail-on reg", ["regression"]),
        ("explain master_", ["master_weight"]),
        ("whatif run --set zero_", ["zero_stage="]),
        ("analyze fix", ["compopt -o default"]),  # This has bash complete a path.
    ],
)
def test_bash_completes(tmp_path, typed, offered):
    (program := tmp_path / "tracekit").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m tracekit "$@"\n')
    program.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", SCRIPT, "bash", *typed.split()], env=environment, capture_output=True, text=True
    )
    assert (list(filter(None, done.stdout.splitlines())), done.stderr) == (offered, "")
