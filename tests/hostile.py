"""Small files that ask for much memory or time. Run as a program, it reads each and prints the outcomes."""

import gzip
import json
import pickle
import resource
import sys
from pathlib import Path

from tests.files import parse
from tracekit import TracekitError

EVENTS = b'{"traceEvents": ['
SPAN = b'{"ph": "X", "cat": "python_function", "name": "%b", "pid": 1, "tid": 1, "ts": 1, "dur": 9},'
MEMORY = b'{"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": 2, "args": {"Bytes": 1, "Device Type": 1}}]}'
READ = "read"


def repeated(head, unit, mebibytes):
    return gzip.compress(head) + gzip.compress(unit * ((1 << 20) // len(unit))) * mebibytes


def doubling_key():
    key = (1,)
    for _ in range(60):
        key = (key, key)
    return b"\x80\x02}" + pickle.dumps(key, 2)[2:-1] + b"Ns."


def one_list_many_times():
    lists = [[{"name": str(n), "filename": "a.py", "line": 1}] * 9000 for n in range(9)]
    entries = [{"action": "alloc", "addr": 1, "size": 1, "frames": frames} for frames in lists]
    return pickle.dumps({"device_traces": [[entry for other in entries for entry in (entries[0], other)] * 2000]})


# Each with what its refusal says. Those that are read would take hours under a pattern that backtracks.
CASES = {
    "memo index": (lambda: b"\x80\x02Nr\xff\xff\xff\x7f.", "not a memory snapshot"),
    "memo index behind a frame": (
        lambda: b"\x80\x04\x95\x02" + bytes(7) + b"J\0" + b"\0\0\0Kr" + b"NNNN.",
        "not a memory snapshot",
    ),
    "string length": (lambda: b"\x80\x02X\xff\xff\xff\x7fabc", "truncated"),
    "bytes length": (lambda: b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b"abc", "truncated"),
    "bytearray length": (lambda: b"\x80\x05\x96" + (1 << 33).to_bytes(8, "little") + b"abc", "damaged"),
    "integer length": (lambda: b"\x80\x02\x8b\xff\xff\xff\x7fabc", "truncated"),
    "frame length": (lambda: b"\x80\x04\x95" + (1 << 40).to_bytes(8, "little") + b"N.", "truncated"),
    "endless marks": (lambda: b"\x80\x02" + b"(" * 100_000, "nests"),
    "endless lists": (lambda: b"\x80\x02" + b"]" * 300_000 + b"a" * 299_999 + b".", "nests"),
    "endless dicts": (lambda: repeated(b"\x80\x02", b"}N", 7), "nests"),
    "nested tuple as a key": (lambda: b"\x80\x02})" + b"\x85" * 500_000 + b"Ns.", "nests"),
    "doubling tuple as a key": (doubling_key, "nests"),
    "pickle that inflates": (lambda: repeated(b"\x80\x02", b"N", 100), "TRACEKIT_MAX_SIZE"),
    "one segment many times": (lambda: pickle.dumps({"segments": [{"blocks": [{}] * 9000}] * 9000}), "malformed"),
    "one stack many times": (one_list_many_times, READ),
    "long path in a frame": (lambda: EVENTS + SPAN % (b"a/" * 500_000 + b"x.py(1): f") + MEMORY, READ),
    "many open spans": (lambda: EVENTS + SPAN % b"f" * 5000 + (MEMORY[:-2] + b",") * 2000 + MEMORY, READ),
    "trace that inflates": (lambda: repeated(EVENTS, b" ", 200), "TRACEKIT_MAX_SIZE"),
    "endless name": (lambda: repeated(EVENTS + b'{"name": "', b"a", 100), "TRACEKIT_MAX_EVENT_SIZE"),
    "endless arrays": (lambda: repeated(EVENTS, b"[", 100), "TRACEKIT_MAX_DEPTH"),
    "endless arguments": (lambda: repeated(EVENTS + b'{"args": ', b'{"a":', 100), "TRACEKIT_MAX_DEPTH"),
    "endless scraps": (lambda: repeated(EVENTS, b"{},", 100), "not events"),
    "name of keys": (lambda: EVENTS + SPAN % (b'"name":"' * 100_000) + MEMORY, READ),
    "name of spaces": (lambda: EVENTS + SPAN % (b'"}' + b" " * 500_000 + b"x") + MEMORY, READ),
    "blank lines": (lambda: b"\n" * 200_000, READ),
    "comments": (lambda: b"/* */ " * 5000 + b"? zero_optimization:", READ),
    "nested config": (lambda: b'{"zero_optimization":' * 20_000, "not valid JSON or HJSON"),
    **{
        f"line of {unit}": (lambda unit=unit: b"log\n" + (unit.encode() * 20_000 + b"\n") * 2, READ)
        for unit in (
            "a_mem_gpu",
            "| 1 1 C " + " " * 20,
            "time (ms) | a",
            "partition count [1] and sizes[",
            "zero_config . stage=offload_a=b(",
            'File "CUDA out of memory. Tried to allocate 1',
            "DefaultCPUAllocator: ",
            "\x1b]",
        )
    },
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    outcomes = {}
    for name, (make, _) in CASES.items():
        print(name, file=sys.stderr)  # the last one named is the one that killed the process
        data = make()
        try:
            parse(Path(sys.argv[1]), data)
            outcomes[name] = READ
        except TracekitError as error:
            outcomes[name] = f"{error.cause}. {error.remedy}"
    print(json.dumps(outcomes))
