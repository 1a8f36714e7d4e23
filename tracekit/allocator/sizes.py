"""The sizes that torch's CUDA caching allocator works with, and how it rounds a request."""

from __future__ import annotations

from tracekit.units import MIB

# cuBLAS's workspace has the first size by default before Hopper, and the second from Hopper on and under ROCm.
CUBLAS_WORKSPACES = (8_519_680, 32 * MIB)
# Requests up to this size share small segments. A large block also keeps a remainder up to it.
SMALL_REQUEST = MIB
# The sizes below are torch's own, from its caching allocator. Every block is a multiple of the smallest.
MIN_BLOCK = 512
SMALL_SEGMENT = 2 * MIB
LARGE_SEGMENT = 20 * MIB
# From this size a request gets a segment of its own, which is rounded up to a multiple of the next.
_OWN_SEGMENT_FROM = 10 * MIB
_OWN_SEGMENT_MULTIPLE = 2 * MIB


def rounded(size: int, multiple: int = MIN_BLOCK) -> int:
    """Rounds a size up to a multiple, and never to zero."""
    return max(1, -(-size // multiple)) * multiple


def segment_for(request: int) -> int:
    """Returns what the allocator asks of the driver to serve a request. torch's OOM message gives this size."""
    if request <= SMALL_REQUEST:
        return SMALL_SEGMENT
    if request < _OWN_SEGMENT_FROM:
        return LARGE_SEGMENT
    return rounded(request, _OWN_SEGMENT_MULTIPLE)


def block_for(request: int, divisions: int) -> int:
    """Rounds a request up to its block. With `divisions`, that is one of so many steps between two powers of two."""
    if divisions > 1 and request > MIN_BLOCK * divisions:
        power_below = 1 << (request.bit_length() - 1)
        return rounded(request, power_below // divisions)
    return rounded(request)
