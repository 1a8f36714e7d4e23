"""What tracekit knows of DeepSpeed, FSDP, transformers and the rest, in one module or package for each library.

Each defines a `Framework` (`framework.py`), and `registry.py` lists them all. A framework labels its own allocations
with category rules (`rule.py`), which are built from the conditions in `predicates.py`.
"""
