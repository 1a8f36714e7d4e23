"""Finders that need no recording. They go by the stacks, sizes and lifetimes of blocks, or by a log's traceback."""
