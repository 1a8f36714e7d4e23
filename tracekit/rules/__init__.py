"""The rules that give each allocation its category. `labelling.py` tries them in order.

A framework's own rules are with it, in `frameworks/`.
"""
