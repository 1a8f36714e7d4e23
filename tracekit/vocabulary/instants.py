"""An instant is a position in one device's sequence of allocator events. These two lie outside the sequence.

An allocation holds memory at instant t when `born <= t < released`.
"""

BEFORE = -1  # A block that is older than the capture is born here.
NEVER = 1 << 62  # A block that is still alive at its end is freed here.
