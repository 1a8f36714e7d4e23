"""Replays a device's events into the lifetimes of its allocations, and places those in the job's steps."""
