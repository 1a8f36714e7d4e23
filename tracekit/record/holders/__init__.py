"""Walks the live process, to find which variable or attribute keeps each block of memory alive: the block's holder.

`walk` does the whole job. `frames` reads the running calls, `heap` follows references from them, and `tensors` adds
those that torch keeps in C++. `roots`, `links` and `paths` then find the best Python expression for each tensor, and
`grouping` joins similar ones into holders. `models`, `statement` and `source` say what the job was doing.

None of it may run the job's code. So it calls no method of the job's objects, and uses `issubclass(type(x), ...)` in
place of `isinstance`, which would ask for `__class__`. `frames`, `heap`, `roots`, `links`, `paths` and `source` import
no torch, so that they can be tested under every release of Python.
"""
