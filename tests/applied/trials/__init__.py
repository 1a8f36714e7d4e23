"""Trials run the lines of a fix, as a user would paste them. They run in processes of their own, on tiny models."""
