"""Step time: each instant of a step is given to one part, such as compute, communication or data loading.

`measure.measure_steps` is the entry point. It finds the steps (`steps`), decides which part owns each instant
(`ownership`), explains the GPU's idle time (`idle`), and returns a `step_time.Timing`.
"""
