"""Predicts the time of a step after a change.

`predictor` is the entry point. It scales what `profile` measured in a trace by the amounts in `volumes`, and uses the
`rates` of other machines for what the trace did not measure.
"""
