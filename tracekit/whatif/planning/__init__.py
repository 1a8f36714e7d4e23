"""Makes the capture of a job that has never run.

`job` decides its settings. `capture` has the predictor turn a dry run into that job's blocks, and writes them as a
plan, which every later stage reads as it reads a recording.
"""
