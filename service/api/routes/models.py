"""The routes that list, pin and roll back a pool's models.

They read and write the store, so they are not `async`: FastAPI runs them off the event loop.
"""

from datetime import datetime
from typing import Literal

from fastapi import FastAPI
from pydantic import BaseModel, Field

from model_store import ModelError
from service.api.routes.admission import OwnPool
from service.api.schemas import requests
from service.core.errors import ConflictError
from service.models.records import Verdict
from service.models.served import ServedModels
from service.runtime.scheduler import Scheduler


class ModelVersionOut(BaseModel):
    version: int
    state: Literal["in_use", "kept", "withdrawn", "damaged"]
    created: datetime | None = None
    learned_from: int | None = Field(None, description="None for the model that the pool began on.")
    scores: dict[str, float] = Field({}, description="Of its training, or of its promotion.")


class ModelsOut(BaseModel):
    pool: str
    version: int = Field(description="The one in use.")
    pinned: bool
    falling_back: bool = Field(description="Whether eft answers, because that one loses to it.")
    versions: list[ModelVersionOut]
    verdicts: list[Verdict] = Field(description="The gate's latest 50, oldest first.")


def add_model_routes(app: FastAPI, scheduler: Scheduler) -> None:
    def models_of(pool: str) -> ServedModels:
        if scheduler.learning is None:
            raise ConflictError(
                "no_models",
                f"the policy {scheduler.settings.policy} has no versions; use --policy raise",
            )
        scheduler.require_pool(pool)
        return scheduler.learning.served

    @app.get("/models")
    def list_models(pool: OwnPool) -> ModelsOut:
        """The pool's versions, and the gate's verdicts."""
        return _view(models_of(pool), pool)

    @app.post("/models/pin")
    def pin_model(body: requests.ModelIn, pool: OwnPool) -> ModelsOut:
        """Serve this version until it is unpinned. Learning and the gate pause meanwhile."""
        models_of(pool).pin(pool, body.version)
        return list_models(pool)

    @app.post("/models/unpin")
    def unpin_model(pool: OwnPool) -> ModelsOut:
        """Go back to the newest version that is not withdrawn."""
        models_of(pool).pin(pool, None)
        return list_models(pool)

    @app.post("/models/rollback")
    def roll_back_model(body: requests.ModelIn, pool: OwnPool) -> ModelsOut:
        """Withdraw this version and all later ones. Learning goes on from the one before."""
        models_of(pool).roll_back(pool, body.version)
        return list_models(pool)


def _view(all_served: ServedModels, pool: str) -> ModelsOut:
    served, versions = all_served[pool], []
    for version in all_served.models.versions(pool):
        try:
            manifest = all_served.models.manifest(pool, version)
        except ModelError:
            versions.append(ModelVersionOut(version=version, state="damaged"))
            continue
        out_of_use: Literal["kept", "withdrawn"] = (
            "withdrawn" if version in served.orders.withdrawn else "kept"
        )
        versions.append(
            ModelVersionOut(
                state="in_use" if version == served.model.version else out_of_use,
                **manifest.model_dump(include={"version", "created", "learned_from", "scores"}),
            )
        )
    return ModelsOut(
        pool=pool,
        version=served.model.version,
        pinned=served.pinned,
        falling_back=served.overruled,
        versions=versions,
        verdicts=served.progress.verdicts,
    )
