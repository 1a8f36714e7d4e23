"""Facts about torch's CUDA caching allocator."""

from __future__ import annotations

from tracekit.units import MIB

# Default sizes before Hopper, and from Hopper on and under ROCm.
CUBLAS_WORKSPACES = (8_519_680, 32 * MIB)
# Requests up to this size share small segments. A large block also keeps a remainder up to it.
SMALL_REQUEST = MIB


def rounded(size: int, multiple: int = 512) -> int:
    return max(1, -(-size // multiple)) * multiple


def segment_for(request: int) -> int:
    """What the allocator asks of the driver to serve a request. torch's OOM message gives this size."""
    if request <= SMALL_REQUEST:
        return 2 * MIB
    return 20 * MIB if request < 10 * MIB else rounded(request, 2 * MIB)
