"""Versioned weights: safetensors and a JSON manifest, written atomically and never unpickled."""

from model_store.checks import checking
from model_store.manifest import FORMAT_VERSION, Manifest
from model_store.store import (
    SHIPPED_MODELS,
    ModelError,
    ModelStore,
    StoredModel,
    read_model,
    write_atomically,
)

__all__ = [
    "FORMAT_VERSION",
    "SHIPPED_MODELS",
    "Manifest",
    "ModelError",
    "ModelStore",
    "StoredModel",
    "checking",
    "read_model",
    "write_atomically",
]
