"""Compiles the few numeric loops that every decision runs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}


def compiled(function: _Function) -> _Function:
    """At its first call, which takes seconds unless an earlier process has cached the result."""
    try:
        return cast(_Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # No folder can be written to.
        return cast(_Function, numba.njit(**_OPTIONS)(function))
