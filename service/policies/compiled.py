"""The decorators that compile numeric loops with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}


def compiled(function: _Function) -> _Function:
    """Compile the function at its first call. That takes seconds, unless it has been cached."""
    return _jit(function)


def allocation_free(function: _Function) -> _Function:
    """Compile a function that makes no arrays, and so needs no reference counts.

    Counting the references to arrays that are passed on can take longer than the work itself.
    """
    return _jit(function, _nrt=False)


def long_running(function: _Function) -> _Function:
    """Compile the function so that other threads run meanwhile."""
    return _jit(function, nogil=True)


def also_compiled(function: _Function) -> _Function:
    """Leave the function as plain Python, and let compiled code call it too."""
    return register_jitable(error_model="numpy")(function)


def _jit(function: _Function, **options: Any) -> _Function:
    try:
        return cast(_Function, numba.njit(cache=True, **_OPTIONS, **options)(function))
    except RuntimeError:  # No cache folder is writable.
        return cast(_Function, numba.njit(**_OPTIONS, **options)(function))
