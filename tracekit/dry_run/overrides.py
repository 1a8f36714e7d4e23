"""Replaces kernels in torch's dispatcher while a dry run lasts.

A mode of torch's sees only outermost calls or only innermost ones, and the choices that differ on a GPU lie between.
The dispatcher's table is the whole process's, so every other thread is handed on to what it would have run.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_ONE_AT_A_TIME = threading.Lock()


class Override(NamedTuple):
    operator: Any
    dispatch_key: str
    in_dry_run: Callable[..., Any]
    elsewhere: Callable[..., Any]


@contextmanager
def overriding(overrides: Iterable[Override]) -> Iterator[None]:
    thread = threading.get_ident()

    def kernel_of(override: Override) -> Callable[..., Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            chosen = override.in_dry_run if threading.get_ident() == thread else override.elsewhere
            return chosen(*args, **kwargs)

        return kernel

    with _ONE_AT_A_TIME, torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced.
            for override in overrides:
                library.impl(override.operator, kernel_of(override), override.dispatch_key)
        yield
