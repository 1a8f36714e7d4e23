"""Code that runs inside the training process. It imports neither polars nor matplotlib."""
