"""Makes a prediction's changes in the user's DeepSpeed config, and says what must be edited elsewhere.

`writer` is the entry point. It passes a `Draft` through `origin`, `zero` and `batch`, in that order.
"""
