"""Reads the chrome traces of torch's profiler. `reader.py` is the entry point.

`stream.py` decodes the JSON into events, `tables.py` sorts those into batches of rows, and `pieces.py` drives the two.
None of them imports polars, so they can run in a second process. `columns.py` then turns each batch into a data frame,
and `stacks.py` finds the stack of each memory event.
"""
