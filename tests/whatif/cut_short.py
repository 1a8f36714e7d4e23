"""A real snapshot, edited into what the same job would have left under other circumstances."""

import gzip
import json
import pickle

from tests.builders import FIXTURES


def sidecar(folder, **stated):
    header = {"format": "tracekit-sidecar", "version": 1, "rank": 0, "device": "cuda:0"}
    (folder / "rank0.tracekit.json").write_text(json.dumps(header | stated))
    return folder / "rank0.tracekit.json"


def is_under(event, part_of_a_frame):
    return any(part_of_a_frame in f"{frame['filename']}:{frame['name']}" for frame in event["frames"])


class Recording:
    def __init__(self, case):
        self.document = pickle.loads(gzip.decompress((FIXTURES / case / "rank0.snapshot.pickle.gz").read_bytes()))
        self.events = self.document["device_traces"][0]

    def first(self, part_of_a_frame):
        """Returns the position of the first allocation under a frame whose "path:function" holds that text."""
        return next(
            position
            for position, event in enumerate(self.events)
            if event["action"] == "alloc" and is_under(event, part_of_a_frame)
        )

    def failing_at(self, position, free=0):
        """Refuses the first request from `position` on, and ends the history there."""
        position = next(at for at in range(position, len(self.events)) if self.events[at]["action"] == "alloc")
        refused = self.events[position] | {"action": "oom", "device_free": free}
        del refused["addr"]
        self.events[position:] = [refused]
        marks = self.document.get("external_annotations", [])
        marks[:] = [mark for mark in marks if mark["time_us"] <= refused["time_us"]]
        self.document["segments"] = self._segments()
        return self

    def renaming(self, old, new):
        """Replaces text in every path and annotation."""
        for holder in (*self.events, *(block for one in self.document["segments"] for block in one["blocks"])):
            for frame in holder.get("frames", ()):
                frame["filename"] = frame["filename"].replace(old, new)
        for mark in self.document.get("external_annotations", []):
            mark["name"] = mark["name"].replace(old, new)
        return self

    def _segments(self):
        segments, live = {}, {}
        for event in self.events:
            kept = segments if event["action"].startswith("segment") else live
            if event["action"] in ("alloc", "segment_alloc"):
                kept[event["addr"]] = event
            elif event["action"] in ("free_completed", "segment_free"):
                kept.pop(event["addr"], None)
        blocks = [
            {"address": at, "size": one["size"], "requested_size": one["size"], "frames": one["frames"]}
            | {"state": "active_allocated"}
            for at, one in sorted(live.items())
        ]
        return [
            {"device": 0, "address": start, "total_size": segment["size"], "segment_pool_id": (0, 0)}
            | {"blocks": [block for block in blocks if 0 <= block["address"] - start < segment["size"]]}
            for start, segment in segments.items()
        ]

    def save(self, folder):
        (folder / "snapshot.pickle").write_bytes(pickle.dumps(self.document))
        return folder / "snapshot.pickle"
