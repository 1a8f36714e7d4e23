"""Finds the fastest settings that fit at the same global batch: `choices` lists them, and `search` tries them."""
