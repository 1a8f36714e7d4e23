"""The small times and sizes that the makers of invented blocks share.

A recorded event happens at a whole instant. An invented block gets a fraction, which only sets its place among them.
"""

# This is the step between invented requests that must come in order. It is chosen so that many fit between events.
TICK = 0.01
# A block that lives this long is gone before the next recorded event.
BRIEFLY = 0.5

# These are the bytes of one element.
HALF_BYTES, FP32_BYTES, FP64_BYTES = 2, 4, 8
