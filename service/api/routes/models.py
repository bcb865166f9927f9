"""The routes that list, pin and roll back a pool's models.

They read and write the store, so they are not `async`: FastAPI runs them off the event loop.
"""

from datetime import datetime
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from model_store import ModelError
from service.api.audit import log_action
from service.api.routes.dependencies import AppScheduler, OpenPool, RequestCaller
from service.api.schemas.requests import ModelIn
from service.core.errors import ConflictError
from service.models.records import Verdict
from service.models.served import ServedModels
from service.policies.architecture import PartName
from service.runtime.scheduler import Scheduler

router = APIRouter()


class ModelVersionOut(BaseModel):
    version: int
    state: Literal["in_use", "kept", "withdrawn", "damaged"]
    created: datetime | None = None
    learned_from: int | None = Field(None, description="None for the model that the pool began on.")
    learned_part: str | None = Field(None, description="Which part it changed, if it was learned.")
    scores: dict[str, float] = Field({}, description="Of its training, or of its promotion.")


class ModelsOut(BaseModel):
    pool: str
    version: int = Field(description="The one in use.")
    pinned: bool
    falling_back: bool = Field(description="Whether a rule answers, because that one loses to it.")
    parts_falling_back: list[PartName]
    versions: list[ModelVersionOut]
    verdicts: list[Verdict] = Field(description="The gate's latest 50, oldest first.")


@router.get("/models")
def list_models(pool: OpenPool, scheduler: AppScheduler) -> ModelsOut:
    """The pool's versions, and the gate's verdicts."""
    all_served = _served_models(scheduler, pool)
    served = all_served[pool]
    return ModelsOut(
        pool=pool,
        version=served.model.version,
        pinned=served.pinned,
        falling_back=bool(served.overruled),
        parts_falling_back=sorted(served.overruled),
        versions=[_describe(all_served, pool, each) for each in all_served.models.versions(pool)],
        verdicts=served.progress.verdicts,
    )


@router.post("/models/pin")
def pin_model(
    body: ModelIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> ModelsOut:
    """Serve this version until it is unpinned. Learning and the gate pause meanwhile."""
    _served_models(scheduler, pool).pin(pool, body.version)
    log_action(caller, pool, "pin", f"pinned model version {body.version}")
    return list_models(pool, scheduler)


@router.post("/models/unpin")
def unpin_model(pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller) -> ModelsOut:
    """Go back to the newest version that is not withdrawn."""
    _served_models(scheduler, pool).pin(pool, None)
    log_action(caller, pool, "unpin", "unpinned the model")
    return list_models(pool, scheduler)


@router.post("/models/rollback")
def roll_back_model(
    body: ModelIn, pool: OpenPool, scheduler: AppScheduler, caller: RequestCaller
) -> ModelsOut:
    """Withdraw this version and all later ones. Learning goes on from the one before."""
    _served_models(scheduler, pool).roll_back(pool, body.version)
    log_action(caller, pool, "rollback", f"rolled back model version {body.version}")
    return list_models(pool, scheduler)


def _served_models(scheduler: Scheduler, pool: str) -> ServedModels:
    if scheduler.learning is None:
        policy = scheduler.settings.policy
        raise ConflictError("no_models", f"the policy {policy} has no versions; use --policy raise")
    scheduler.require_pool(pool)
    return scheduler.learning.served


def _describe(all_served: ServedModels, pool: str, version: int) -> ModelVersionOut:
    try:
        manifest = all_served.models.manifest(pool, version)
    except ModelError:
        return ModelVersionOut(version=version, state="damaged")
    served = all_served[pool]
    facts = manifest.model_dump(include={"version", "created", "learned_from", "scores"})
    if manifest.learned_from is not None:
        # The first release learned only this part, and did not say so.
        facts["learned_part"] = manifest.learned_part or "assign"
    if version == served.model.version:
        return ModelVersionOut(state="in_use", **facts)
    is_withdrawn = version in served.orders.withdrawn
    return ModelVersionOut(state="withdrawn" if is_withdrawn else "kept", **facts)
