"""A server's or a connection's failure, worded as tracekit's other errors are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus

from tracekit.errors import TracekitError
from tracekit.inputs.sources import without_secrets

_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_DETAIL_CHARACTERS = 200
TRY_AGAIN = "Try again, or download it and give the file"


@dataclass
class DowngradeError(Exception):
    """An https URL redirects to one that is not encrypted."""

    target: str


@dataclass
class StatusError(Exception):
    code: int  # gcsfs's own error has this name for the status too.

    def __str__(self) -> str:
        return f"HTTP status {self.code}"


@contextmanager
def explaining(name: str, remedy_for_denial: str, is_midway: bool = False) -> Iterator[None]:
    """Turns whatever a back end raises into a `TracekitError`. They share no base class but `Exception`."""
    try:
        yield
    except TracekitError:
        raise
    except Exception as error:
        # The original is not chained, since a traceback would show a signed URL whole.
        raise TracekitError(name, *_cause_and_remedy(error, remedy_for_denial, is_midway)) from None


def _cause_and_remedy(error: Exception, remedy_for_denial: str, is_midway: bool) -> tuple[str, str]:
    status = getattr(error, "code", None)
    detail = without_secrets(" ".join(str(error).split()))[:_DETAIL_CHARACTERS] or type(error).__name__
    if isinstance(error, DowngradeError):
        cause = f"the server redirects from https to {without_secrets(error.target)}, which is not encrypted"
        return cause, "Ask for an https link, or give that URL if you trust the network"
    if isinstance(error, FileNotFoundError) or status == HTTPStatus.NOT_FOUND:
        return "there is no such file or folder on the server", "Check the URL"
    if _is_denial(error) or status in _DENIED:
        return f"access was refused ({detail})", remedy_for_denial
    if is_midway:
        return f"the download broke off ({detail})", TRY_AGAIN
    return f"it cannot be fetched ({detail})", "Check the URL and the network, and try again"


def _is_denial(error: Exception) -> bool:
    """Tells a refusal as s3fs, botocore and gcsfs raise it. They may be missing, so a name stands for a type."""
    is_gcsfs_refusal = type(error) is OSError and str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or "Credentials" in type(error).__name__ or is_gcsfs_refusal
