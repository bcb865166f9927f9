"""The annotations `raise_workload` and `raise_type`, and keeping them through optimisation."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import dask.config

_OPTIMIZERS = {"array_optimize": "dask.array.optimization", "bag_optimize": "dask.bag.core"}


def has_hints(annotations: Mapping[str, Any] | None) -> bool:
    return annotations is not None and (
        "raise_workload" in annotations or "raise_type" in annotations
    )


def keep_hints_on_collections() -> None:
    """Have this process's arrays and bags keep their hints, unless it has its own optimisers."""
    optimizers = {"array_optimize": _optimize_array, "bag_optimize": _optimize_bag}
    dask.config.set({k: f for k, f in optimizers.items() if k not in dask.config.config})


def _optimize_array(graph: Any, keys: Any, **options: Any) -> Any:
    return _optimize("array_optimize", graph, keys, **options)


def _optimize_bag(graph: Any, keys: Any, **options: Any) -> Any:
    return _optimize("bag_optimize", graph, keys, **options)


def _optimize(setting: str, graph: Any, keys: Any, **options: Any) -> Any:
    """Optimise as Dask does, but only cull a graph that has hints: fusing tasks drops them."""
    if any(has_hints(layer.annotations) for layer in getattr(graph, "layers", {}).values()):
        return graph.cull({*dask.core.flatten([keys])})
    return import_module(_OPTIMIZERS[setting]).optimize(graph, keys, **options)
