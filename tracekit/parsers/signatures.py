"""The first bytes of files that are given by mistake: other formats, and what tracekit itself wrote."""

from __future__ import annotations

import re
from pathlib import Path

from tracekit.errors import UnrelatedFileError

WHAT_IS_READ = "Give a torch profiler trace, a memory snapshot, a DeepSpeed config or a training log"
STORE_AGAIN = "Store it again with `tracekit analyze RUN --json`"
TAR = rb"(?s).{257}ustar(\x0000|  \0)"
ZIP = rb"PK\x03\x04"

BYTE_ORDER_MARK = b"\xef\xbb\xbf"
PARQUET = rb"PAR1\x15"
OWN_PAGE = rb"(?s)\s*<!doctype html>.{0,400}default-src 'none'; img-src data:"
# Every table opens with these columns. A spreadsheet may have saved it again, in a dialect of its own.
OWN_CSV = rb'(sep=.\s+)?"?rank"? ?[,;\t|] ?"?device"? ?[,;\t|]'
OWN_PLOT = rb"(?s)\x89PNG\r\n.{0,100}Software\0tracekit|<\?xml.{0,1500}<dc:title>tracekit<"
_TORCH_SAVE = rb"(?s)PK\x03\x04.{26,300}data\.pkl|\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_OTHER_CHECKPOINT = rb'(?s).{4}\0{4}\{"|GGUF[\1-\x09]\0'
_TIMELINE = "the output of torch's export_memory_timeline(), which holds totals and no allocations"
_USE_TRACE = "Give the same profile's export_chrome_trace() instead"
_UNPACK = "Unpack it, and give what is inside"
_GIVE_ITSELF = "Give that archive itself"
# Each is a signature, what such a file is, and what to do instead.
_OTHER_FORMATS = (
    (_TORCH_SAVE, "a model checkpoint from torch.save()", WHAT_IS_READ),
    (ZIP, "a zip archive within a folder, an archive or a compressed file", _GIVE_ITSELF),
    (TAR, "a tar archive within a folder or an archive", _GIVE_ITSELF),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd", "compressed twice", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", "an archive other than tar or zip", _UNPACK),
    (_OTHER_CHECKPOINT, "a model checkpoint", WHAT_IS_READ),
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself", "Fetch it with `git lfs pull`"),
    (rb"\s*\[\s*\[\s*(\d{10,}|-1)\s*[,\]]", _TIMELINE, _USE_TRACE),
    (rb"(?s)\s*<html>.{0,200}GPU Memory Timeline", _TIMELINE, _USE_TRACE),
)

_OWN = "tracekit's own output"
_GIVE_ITS_INPUT = "Give the files that it was made from"
_OTHER_JSON = "tracekit's own output, from another command than analyze"
_GIVE_RUN = f"{_GIVE_ITS_INPUT}. Of stored JSON, `tracekit diff` takes only that of `tracekit analyze --json`"
_STORED_ANALYSIS = rb'\s*\{\s*"schema"\s*:\s*\d+\s*,\s*"devices"'
# Each of these may quote a failure, and so could pass for a log.
_NOT_EVIDENCE = (
    (rb"(?s)\s*<!(?i:doctype) html.{0,60000}?(--jp-|jp-Notebook)", "a notebook's web page", "Give the .ipynb file"),
    (rb'\s*\{\s*"schema"\s*:\s*\d+\s*,\s*"(summary|memory|peak_bytes|candidates|device)"', _OTHER_JSON, _GIVE_RUN),
    (OWN_PAGE, _OWN, _GIVE_ITS_INPUT),
    (OWN_CSV, _OWN, _GIVE_ITS_INPUT),
    (PARQUET, "a Parquet table", WHAT_IS_READ),
    (rb"(?s)\x89PNG\r\n|\s*(<\?xml.{0,400})?<svg\b", "a picture, not a format that tracekit reads", WHAT_IS_READ),
)
# `report/export/perfetto.py` puts this process before a trace's first event.
PERFETTO_EXPORT = re.compile(rb'"pid":\s*1073741824,\s*"tid":\s*0,\s*"args":\s*\{\s*"name":\s*"Memory on ')


class NotEvidenceError(UnrelatedFileError):
    """A script, a report or the like. People keep those beside a run, so a pattern such as run/* catches them."""


class StoredAnalysisError(NotEvidenceError):
    """The JSON of `tracekit analyze`. Only a diff reads it, and only where it is given no other evidence."""


def stored_analysis_error(path: Path) -> StoredAnalysisError:
    remedy = f"{_GIVE_ITS_INPUT}, or give it to `tracekit diff` as one of the two runs"
    return StoredAnalysisError(path, f"{_OWN}, a stored analysis", remedy)


def is_checkpoint(head: bytes) -> bool:
    return bool(re.match(_TORCH_SAVE, head) or re.match(_OTHER_CHECKPOINT, head))


def is_archive(head: bytes) -> bool:
    """Tells whether decompressed bytes open a tar or zip archive. torch.save() writes zip archives too."""
    return bool(re.match(TAR, head) or (re.match(ZIP, head) and not is_checkpoint(head)))


def refuse_by_signature(path: Path, head: bytes, raw_head: bytes) -> None:
    """Raises if the file has one of these signatures. `raw_head` is `head` as it was before any decoding of text."""
    for signature, what, remedy in _OTHER_FORMATS:
        # The zeros in a checkpoint's header can pass for UTF-32, and then only the raw head shows it.
        if re.match(signature, head) or re.match(signature, raw_head):
            raise UnrelatedFileError(path, what, remedy)
    if re.match(_STORED_ANALYSIS, head.removeprefix(BYTE_ORDER_MARK)):
        raise stored_analysis_error(path)
    for signature, what, remedy in _NOT_EVIDENCE:
        if re.match(signature, head.removeprefix(BYTE_ORDER_MARK)):
            raise NotEvidenceError(path, what, remedy)
