"""Records a training job. It must never change what the job does, and imports neither polars nor matplotlib.

`tracekit record` runs `launch`, which starts the job with `startup/` on its PYTHONPATH. In each of the job's Python
processes, `attach` waits for torch to be imported and then starts a `recorder`.

The analysis knows a stack frame for one of the recorder's wrappers by its file being directly in this folder. So code
that wraps a call of the job's may not move to a subfolder.
"""
