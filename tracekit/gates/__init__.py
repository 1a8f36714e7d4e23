"""Limits and findings that fail a CI job."""
