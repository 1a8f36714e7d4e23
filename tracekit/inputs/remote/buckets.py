"""S3 and Google Cloud Storage. Credentials and endpoints are found by s3fs and gcsfs, in their usual places."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from tracekit.inputs.remote.store import Entry
from tracekit.inputs.sources import Readable

# gcsfs logs a traceback for an error that it also raises, and Python would print that for want of a handler.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Buckets:
    filesystem: Any
    remedy_for_denial: str

    def find(self, url: str) -> Entry:
        address = url.partition("://")[2].rstrip("/")
        if "/" not in address:  # A bucket is a folder, and asking about the bucket itself takes other rights.
            return Entry(address, address, is_folder=True)
        return _entry(address, self.filesystem.info(address))

    def entries(self, folder: Entry) -> Iterator[Entry]:
        for details in self.filesystem.ls(folder.address, detail=True):
            address = details["name"].rstrip("/")
            if address.rpartition("/")[0] == folder.address:
                yield _entry(address, details)

    def open(self, file: Entry) -> AbstractContextManager[Readable]:
        opened: AbstractContextManager[Readable] = self.filesystem.open(file.address, "rb", cache_type="none")
        return opened


def _entry(address: str, details: dict[str, Any]) -> Entry:
    return Entry(address, address.rpartition("/")[2], details["type"] == "directory", details.get("size"))


def s3() -> Buckets:
    from s3fs import S3FileSystem

    remedy = "Check the AWS credentials and their right to list and read. For a public bucket, set FSSPEC_S3_ANON=true"
    # A shared instance would answer from its old listings, in a notebook that watches a running job.
    return Buckets(S3FileSystem(skip_instance_cache=True), remedy)


def google() -> Buckets:
    # The package's default class also asks a second, experimental service about each bucket.
    from gcsfs.core import GCSFileSystem

    remedy = "Run `gcloud auth application-default login`, and check the account's right to list and read"
    return Buckets(GCSFileSystem(skip_instance_cache=True, session_kwargs={"trust_env": True}), remedy)
