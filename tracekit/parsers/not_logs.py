"""Telling a job's output from text that only speaks of it: scripts, documents, and tracekit's saved screens.

A log can quote any of those, since jobs print their own script and end by running tracekit. So a text is set aside
only if it has the shape of one, and nothing in it was printed by a job.
"""

from __future__ import annotations

import ast
import io
import re
import warnings
from pathlib import Path

from tracekit.parsers.log.lines import without_decoration, without_prefix
from tracekit.parsers.log.reader import read_log
from tracekit.parsers.signatures import NotEvidenceError

# These are chosen. A longer text is a log, and a log has few lines of code apart from those in its tracebacks.
MAX_SCRIPT_BYTES = 1 << 20
_CODE_ONE_LINE_IN = 4
_JUDGED_CHARACTERS = 400  # Only so much of each line is matched, which limits the work on a long one.

_PYTHON_STATEMENT = re.compile(r"(?m)^(import \w|from [\w.]+ import |def |class |try:|if |for |with |[\w.]+( = |\())")
_COMMENT = re.compile(r"\s*(#|//|/\*|(?i:rem) )")
_CODE = re.compile(
    r"""(?x)\s*(
        (if|elif|else|fi|for|while|do|done|case|esac|try|except|def|class|import|from|return|raise|function)\b
      | (set|export|source|module|conda|cd|echo|grep|exit|srun|sbatch|mpirun|torchrun|deepspeed|accelerate)[ ]
      | (python[\d.]*|FROM|RUN|ENV|CMD)[ ] | [A-Z_]+= | [%!]\w | ``` | \[\[?[ ]
      | .*([;\\]|[ ]\#[ ].*)\s*$
    )"""
)
# These are the marks that `report/terminal.py` and `report/markdown.py` give to advice, findings, totals and notes.
_TRACEKIT_SCREEN = re.compile(
    r"  (Do|Or|Won't help|If \w+) {3,}\S|\S.*  \[[a-z-]+\]\s*$|  allocated(, in \w+)? +\d|Note: |- \*\*\w.*:\*\* |\|---"
)
_QUOTED = re.compile(r'"[^"]*"|`[^`]*`')
# An error that is copied from an issue may fill a line between backticks.
_FENCED_ERROR = re.compile(r"^`{1,3}([\w.]{1,200}Error: [^`]*)`{0,3}\s*$")
# These are lines as interpreters, shells, launchers and loggers print them.
_JOB_OUTPUT = re.compile(
    r"""(?x)
        Traceback[ ]\(most[ ]recent | [\w.]*(Error|Exception):[ ] | Killed\s*$ | \S+:[ ]line[ ]\d+:
      | (slurmstepd|srun): | \[[ ]*\d+\.\d+\] | \[?[A-Z]?\d{4}[ ]\d\d:\d\d | exitcode\s*: | Reason:
    """
)


def refuse_if_not_a_log(path: Path, text: str) -> None:
    """Raises if the text is a script, a document or a saved screen, and so not a log."""
    script = NotEvidenceError(path, "a script or a document, not a job's output", "Give the log that the job printed")
    if _is_python(text):
        raise script
    lines = [line for line in map(without_decoration, text.splitlines()) if line.strip()]
    openings = [line[:_JUDGED_CHARACTERS] for line in lines]
    if any(map(_TRACEKIT_SCREEN.match, openings)) and not _has_job_output(path, lines):
        raise NotEvidenceError(path, "a saved report, not a job's output", "Give the files that it was made from")
    if _looks_like_a_script(openings) and not _has_job_output(path, lines):
        raise script


def _is_python(text: str) -> bool:
    """Tells whether the text is a Python program. Parsing runs none of it."""
    if not _PYTHON_STATEMENT.search(text):
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about the user's code.
            statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    # Printed dicts, and lines such as "Killed" and "loss = 2.5", happen to be Python too.
    kinds = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Try, ast.If, ast.For, ast.With)
    return any(isinstance(statement, kinds) or _makes_a_call(statement) for statement in statements)


def _makes_a_call(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr | ast.Assign) and isinstance(statement.value, ast.Call)


def _looks_like_a_script(lines: list[str]) -> bool:
    """Tells whether the text opens with a shebang, a comment or a heading, or is largely code."""
    if not lines:
        return False
    code = sum(bool(_COMMENT.match(line) or _CODE.match(line)) for line in lines)
    return bool(_COMMENT.match(lines[0])) or code >= len(lines) / _CODE_ONE_LINE_IN


def _has_job_output(path: Path, lines: list[str]) -> bool:
    """Tells whether, outside comments and quotes, some line has the form of output or gives measured figures."""
    lines = [_QUOTED.sub("", _FENCED_ERROR.sub(r"\1", line)) for line in lines if not _COMMENT.match(line)]
    for line in lines:
        bare = without_prefix(line)
        if bare != line or _JOB_OUTPUT.match(bare.lstrip()):
            return True
    return read_log(path, io.BytesIO("\n".join(lines).encode())).has_figures
