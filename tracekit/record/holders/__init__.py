"""Asks a live process which of its references hold each block. Only `tensors`, `models` and `walk` import torch."""
