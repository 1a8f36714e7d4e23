"""Cuts a device's history into phases, steps and activities.

`hints.py` reads the phase from each stack. `from_stacks.py` finds the forward and backward passes from those hints, or
`from_lifetimes.py` does if there are no stacks. `intervals.py` numbers the steps around the passes, and `activities.py`
tells training from evaluation and the like.
"""
