"""A web server as a file system. A folder is an index page, and no link is followed out of it.

fsspec's own HTTP file system does not serve. It follows redirects from https to http, lists links that lead out of the
folder, never asks a busy server again, and reports a denial or a bad certificate as a missing file.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from html.parser import HTMLParser
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.utils import get_netrc_auth, requote_uri, urldefragauth
from urllib3.util import Retry

from tracekit.inputs.sources import InsecureRedirectError, Readable

# A download may take as long as it likes, but a server may not be silent for longer. The wait is chosen.
TIMEOUT_SECONDS = 60
# These answers say that the server is busy or restarting.
_TEMPORARY = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
# The counts are chosen. The pauses double and come to 15 seconds, unless the server names its own. A connection that
# fails is tried only once more, since each try can take the whole timeout, and a bad certificate is not tried again.
_RETRY = Retry(
    total=5,
    connect=1,
    read=1,
    other=0,
    status_forcelist=_TEMPORARY,
    backoff_factor=0.5,
    retry_after_max=TIMEOUT_SECONDS,
    raise_on_status=False,
)
# An entry is one name under its folder. This leaves out sorting links, anchors and deeper folders.
_ENTRY = re.compile(r"[^/?#]+/?")


@dataclass
class _StatusError(Exception):
    code: int  # gcsfs's error has this name for the status too, so `remote.py` explains both alike.

    def __str__(self) -> str:
        return f"HTTP status {self.code}"


class WebFileSystem:
    """The server of one URL, and those that it redirects to. It has fsspec's `info`, `ls` and `open`, for reading."""

    def __init__(self, url: str) -> None:
        self._session = _Session(url)

    def info(self, address: str) -> dict[str, Any]:
        try:
            response = self._ask("HEAD", address)
        except _StatusError as error:
            if error.code in _TEMPORARY:
                raise
            response = self._ask("GET", address)  # A URL is signed for one method, and some servers know no HEAD.
        response.close()
        reached = urlsplit(response.url)
        is_page = "html" in response.headers.get("Content-Type", "html")
        if is_page and reached.path.endswith("/") and not reached.query:
            return {"type": "directory"}
        length = response.headers.get("Content-Length", "")
        return {"type": "file", "size": int(length) if length.isdecimal() and int(length) else None}

    def ls(self, address: str, **_options: object) -> Iterator[dict[str, Any]]:
        page = _IndexPage()
        with closing(self._ask("GET", address)) as response:
            page.feed(response.content.decode(errors="replace"))
        # After a redirect, the links are relative to where the page really is.
        base = urldefragauth(response.url)
        for link in sorted({requote_uri(urljoin(base, link)) for link in page.links}):
            if link.startswith(base) and _ENTRY.fullmatch(link.removeprefix(base)):
                yield {"name": link, "type": "directory" if link.endswith("/") else "file"}

    @contextmanager
    def open(self, address: str, _mode: str, **_options: object) -> Iterator[Readable]:
        with closing(self._ask("GET", address)) as response:
            yield response.raw

    def _ask(self, method: str, address: str) -> requests.Response:
        """Returns a response whose body has not been read yet. It raises for a status of 300 or more."""
        try:
            # A password in the URL is left to the session, which keeps it from other origins.
            response = self._session.request(method, urldefragauth(address), stream=True, timeout=TIMEOUT_SECONDS)
        except requests.ConnectionError as error:
            # The reason would be lost at the end of a long text on the pool and its retries.
            raise getattr(error.args[0], "reason", error) from None
        if response.status_code >= HTTPStatus.MULTIPLE_CHOICES:
            response.close()
            raise _StatusError(response.status_code)
        return response


class _Session(requests.Session):
    """Retries, and follows redirects. Credentials go only to the origin of `url`, and https never leads to http."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._origin = urldefragauth(url)
        given = urlsplit(url)
        in_url = unquote(given.username or ""), unquote(given.password or "")
        self._credentials = in_url if any(in_url) else get_netrc_auth(url)
        # Left to itself, requests gives the default entry of ~/.netrc to any host that it is sent to.
        self.auth = self._authorise
        # The bytes that arrive are counted against the size that the server stated.
        self.headers["Accept-Encoding"] = "identity"
        for scheme in ("http://", "https://"):
            self.mount(scheme, HTTPAdapter(max_retries=_RETRY))

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.pop("Authorization", None)
        if self._credentials and not self.should_strip_auth(self._origin, request.url or ""):
            request.prepare_auth(self._credentials)
        return request

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        self._authorise(prepared_request)

    def get_redirect_target(self, resp: requests.Response) -> str | None:
        if not (location := super().get_redirect_target(resp)):
            return None
        source, target = urlsplit(resp.url), urlsplit(urljoin(resp.url, location))
        if source.scheme != "https" or target.scheme == "https":
            return location
        # A server behind a proxy that terminates TLS believes that its own address begins with http.
        if target.netloc == source.netloc:
            return target._replace(scheme="https").geturl()
        resp.close()
        raise InsecureRedirectError(target.geturl())


class _IndexPage(HTMLParser):
    """Collects a page's links. The parser undoes their escapes, such as &amp;."""

    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)
