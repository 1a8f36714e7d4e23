"""A server on loopback that speaks as much of S3, Google Cloud Storage and a web server as reading takes."""

import json
import re
import ssl
import threading
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "bucket"
MODIFIED = "2025-01-01T00:00:00.000Z"


class Server(ThreadingHTTPServer):
    """S3 is under /bucket, Google's API under /storage and /download, and the web server under /web."""

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.files = {}
        self.requests, self.sent = [], 0
        self.authorizations = set()  # Each request's header, or None.
        self.setbacks = []  # The statuses of the next answers, whatever is asked.
        self.knows_head = True
        self.forbidden, self.dropped, self.redirects = set(), set(), {}
        self.states_lengths = True  # Otherwise only the closing of the connection ends a download.
        self.extra_links = []
        self.media_link = None

    def url(self, scheme, key):
        return f"{self.address}/web/{key}" if scheme == "http" else f"{scheme}://{BUCKET}/{key}"

    def put(self, key, folder):
        self.files |= {
            f"{key}/{file.relative_to(folder)}": file.read_bytes() for file in folder.rglob("*") if file.is_file()
        }

    def listing(self, prefix):
        """The keys and the folders directly under a prefix."""
        rests = [key.removeprefix(prefix) for key in sorted(self.files) if key.startswith(prefix)]
        folders = {prefix + rest.partition("/")[0] + "/" for rest in rests if "/" in rest}
        return [prefix + rest for rest in rests if "/" not in rest], sorted(folders)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append(self.path)
        parts = urlsplit(self.path)
        path, query = unquote(parts.path), dict(parse_qsl(parts.query))
        self.server.authorizations.add(self.headers["Authorization"])
        with suppress(ConnectionError, ssl.SSLError):
            if self.server.setbacks:
                self.answer(self.server.setbacks.pop(0))
            elif self.command == "HEAD" and not self.server.knows_head:
                self.answer(403)
            elif any(key in path or key in query.get("prefix", "") for key in self.server.forbidden):
                self.answer(403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")
            elif path.startswith("/web/"):
                self.web(path.removeprefix("/web/"))
            elif match := re.fullmatch(rf"(/download)?/storage/v1/b/{BUCKET}/o/?(.*)", path):
                self.google(match[2], query)
            elif match := re.fullmatch(rf"/{BUCKET}/?(.*)", path):
                self.s3(match[1], query)
            else:
                self.answer(404)

    do_HEAD = do_GET

    def web(self, key):
        files, folders = self.server.listing(key)
        if key in self.server.redirects:
            self.answer(302, b"Moved", Location=self.server.redirects[key])
        elif key.endswith("/") and (files or folders):
            links = [escape(quote(name.removeprefix(key), safe="/&")) for name in (*files, *folders)]
            page = "".join(f'<a href="{link}">x</a>' for link in ("../", "?C=N", *links, *self.server.extra_links))
            self.answer(200, page.encode(), **{"Content-Type": "text/html"})
        elif key not in self.server.files and any(self.server.listing(key + "/")):
            self.answer(301, Location=f"/web/{quote(key)}/")
        else:
            self.content(key)

    def s3(self, key, query):
        if key:
            return self.content(key)
        files, folders = self.server.listing(query.get("prefix", ""))
        rows = [f"<CommonPrefixes><Prefix>{escape(folder)}</Prefix></CommonPrefixes>" for folder in folders]
        rows += [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(self.server.files[key])}</Size></Contents>" for key in files
        ]
        count = f"<KeyCount>{len(rows)}</KeyCount><IsTruncated>false</IsTruncated>"
        return self.answer(200, f"<ListBucketResult>{count}{''.join(rows)}</ListBucketResult>".encode())

    def google(self, key, query):
        def described(name):
            size, link = str(len(self.server.files[name])), self.server.media_link
            return {"kind": "storage#object", "name": name, "size": size, "updated": MODIFIED, "mediaLink": link}

        if not key:
            files, folders = self.server.listing(query.get("prefix", ""))
            listing = {"kind": "storage#objects", "items": [described(name) for name in files], "prefixes": folders}
            self.answer(200, json.dumps(listing).encode())
        elif key in self.server.files and query.get("alt") != "media":
            self.answer(200, json.dumps(described(key)).encode())
        else:
            self.content(key)

    def content(self, key):
        if key not in self.server.files:
            return self.answer(404)
        data, is_cut = self.server.files[key], key in self.server.dropped
        if match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, data[int(match[1]) : int(match[2]) + 1], is_cut)
        return self.answer(200, data, is_cut)

    def answer(self, status, body=b"", is_cut=False, **headers):
        self.send_response(status)
        if self.server.states_lengths or self.command == "HEAD":
            headers["Content-Length"] = str(len(body))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)
            self.server.sent += len(body)


def self_signed(path):
    """Writes a key and a certificate for the loopback address."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, margin, pem = datetime.now(), timedelta(days=2), serialization.Encoding.PEM
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - margin, now + margin)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + builder.sign(key, hashes.SHA256()).public_bytes(pem))
    return path


@contextmanager
def serving(certificate=None):
    with Server(certificate) as server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
