"""Versioned weights: safetensors and a JSON manifest, written atomically and never unpickled."""

from model_store.model import Manifest, ModelError, StoredModel, checking
from model_store.store import SHIPPED_MODELS, ModelStore, read_model, write_atomically

__all__ = [
    "SHIPPED_MODELS",
    "Manifest",
    "ModelError",
    "ModelStore",
    "StoredModel",
    "checking",
    "read_model",
    "write_atomically",
]
