"""Predicts a job's memory and step time under other settings, from a capture of the job as it is.

`predictor.Predictor` is the entry point. A prediction of the GPU's peak goes through these modules in order:

1. `coverage` keeps the training part of the capture, and refuses what is not modelled.
2. `shape` and `present_job` work out the model and the job's settings. `changed_job` applies the change to them.
3. `recorded_blocks` turns the capture into a list of allocations with lifetimes, which `blocks` defines.
4. `completion` adds the rest of a step that ran out of memory.
5. `step_model` has `activations` and `state/` rewrite those blocks for the change, and finds the new peak. It widens
   the range by what `unknowns` says that the input leaves open.
6. `room` gives the memory that the GPU has for the job, and `host` the RAM that the job needs.
7. `estimate` holds the result.

Beside that, `step_time/` predicts the time of a step, `tuning/` searches for the fastest settings that fit, and
`configs/` writes a change into the user's DeepSpeed config. Throughout, `now` is the job as it was recorded, `after`
is the job with the change, and a pass is one micro-batch's forward and backward.
"""
