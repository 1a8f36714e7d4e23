"""The verdict on an out-of-memory error.

A verdict has a cause, which is a kind of memory or a circumstance such as fragmentation. It may also have a culprit:
one thing that the user should remove or shrink. `verdict.py` judges a capture and `from_log.py` a log alone. Both get
their culprit from `search.py`, which tries the finders: functions that each return one kind of `Culprit`, or None.
"""
