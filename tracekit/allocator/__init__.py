"""A model of torch's CUDA caching allocator, and its replay over a history."""
