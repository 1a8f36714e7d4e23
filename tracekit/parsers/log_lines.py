"""What terminals, launchers and CI systems write around a job's own text."""

from __future__ import annotations

import re

# The escape character also arrives spelled out, by `cat -v`, syslog and JSON.
_ESCAPE = re.compile(
    r"(?:\x1b|\^\[|#033|\\u001[bB])\[[0-9;?]{0,40}[A-Za-z]|\x1b\([AB0]|\x1b\][^\x07\x1b]{0,400}(?:\x07|\x1b\\)"
)
_RANK = re.compile(r"\[rank(\d{1,7})\]:|\[\d{1,7},(?:mpirank:)?(\d{1,7})(?:,[\w.-]{1,60})?\]<std")
_PREFIX = re.compile(
    r"""(?x)(?:[ ]{0,4}(?:
        \[[a-z]{1,20}\d{1,7}\]:                                  # torch and torchrun
      | \[\d{1,7},[\w:,.-]{1,80}\]<std(?:out|err)>:              # mpirun
      | \([\w.]{1,80}[ ]pid=[^)]{1,80}\)                         # Ray
      | \[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d:.,+-]{0,16}Z?\]?(?:[ ]std(?:out|err)[ ][FP])?
      | (?:[A-Za-z][\w.-]{0,60}\d|[\d.]{1,15}):(?=\s)            # pdsh's host, and srun's task
    )){1,8}"""
)


def plain(line: str) -> str:
    """Without colour codes, zeros, and the hard spaces of text that was copied from a web page."""
    if "\0" in line:
        line = line.replace("\0", "")
    if "\x1b" in line or "^[" in line or "#033" in line or "\\u001" in line:
        line = _ESCAPE.sub("", line)
    return line if line.isascii() else line.replace("\xa0", " ")


def rank_of(line: str) -> int | None:
    match = _RANK.search(line)
    return int(match[1] or match[2]) if match else None


def without_prefix(line: str) -> str:
    match = _PREFIX.match(line)
    return line[match.end() :] if match else line
