"""The annotations `raise_workload` and `raise_type`, and keeping them through optimisation."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from dask.base import dont_optimize
from dask.context import globalmethod
from dask.core import flatten


def has_hints(annotations: Mapping[str, Any] | None) -> bool:
    return annotations is not None and (
        "raise_workload" in annotations or "raise_type" in annotations
    )


@cache
def keep_hints_on_collections() -> None:
    """Replace the default optimisers of this process's arrays and bags with ones that keep hints.

    Dask's settings could name them too, but cluster managers send those to workers as JSON.
    """
    from dask.bag import core as bags

    for collection in (bags.Bag, bags.Item):
        _replace_default(collection, "bag_optimize", bags.optimize)
    with suppress(ImportError):  # Arrays need NumPy.
        from dask.array import core as arrays
        from dask.array.optimization import optimize

        _replace_default(arrays.Array, "array_optimize", optimize)


def _replace_default(collection: Any, setting: str, optimize: Callable[..., Any]) -> None:
    ours = partial(_optimize, optimize)
    collection.__dask_optimize__ = globalmethod(ours, key=setting, falsey=dont_optimize)


def _optimize(optimize: Callable[..., Any], graph: Any, keys: Any, **options: Any) -> Any:
    """Optimise as Dask does, but only cull a graph that has hints: fusing tasks drops them."""
    if any(has_hints(layer.annotations) for layer in getattr(graph, "layers", {}).values()):
        return graph.cull({*flatten([keys])})
    return optimize(graph, keys, **options)
