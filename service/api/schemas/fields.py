"""The types that the bodies of requests are made of."""

import json
from typing import Annotated, Any, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from service.core.errors import InvalidInputError
from service.core.resources import MAX_GPUS, MAX_RESOURCE_NAMES, MEMORY, Resources, resources_from
from service.core.specs import MAX_SLOTS

MAX_ID_LENGTH, MAX_NAME_LENGTH = 4096, 256
_MAX_FIELDS = 64


def _checked_amounts(amounts: object) -> Resources:
    def refusal(problem: str) -> PydanticCustomError:
        return PydanticCustomError("invalid_resource", "{problem}", {"problem": problem})

    if amounts is None:
        return ()
    if not isinstance(amounts, dict):
        raise refusal('give an object of amounts, such as {"memory": 4e9, "gpu": 1}')
    # With too many names, `resources_from` refuses at once.
    for name, amount in amounts.items() if len(amounts) <= MAX_RESOURCE_NAMES else ():
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise refusal(f"give each resource a name of 1 to {MAX_NAME_LENGTH} printable letters")
        if type(amount) not in (int, float):
            advice = "bytes as a number, such as 4e9" if name == MEMORY else "a number, such as 1"
            raise refusal(f"it has {json.dumps(amount)[:50]} of {name!r}; give {advice}")
    try:
        return resources_from(amounts)
    except InvalidInputError as error:
        raise refusal(error.detail) from None


_Item = TypeVar("_Item")
# Validation stops at the first wrong item. An error for each of a million would take gigabytes.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
# An owner's or an engine's.
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
Time = Annotated[
    float,
    Field(ge=0, le=1e15, description="Seconds: Unix time, or the caller's own in a virtual pool."),
]
Seconds = Annotated[float, Field(ge=0, le=1e15)]
Slots = Annotated[int, Field(ge=1, le=MAX_SLOTS)]
Amounts = Annotated[
    Resources,
    PlainValidator(_checked_amounts, json_schema_input_type=dict[str, float] | None),
    Field(
        default_factory=tuple,
        description="Amounts by name. `memory` is bytes, `gpu` is a count, and any other works.",
    ),
]
GpuIndices = Annotated[
    Items[Annotated[int, Field(ge=0, lt=MAX_GPUS)]],
    Field(max_length=MAX_GPUS, description="The indices of the devices that it has."),
]
PoolName = Annotated[
    str,
    Query(min_length=1, max_length=256, description="A set of machines with its own state."),
]


class StrictBody(BaseModel):
    # A typo must never become a silent default, nor `true` a speed of 1.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, body: Any) -> Any:
        if isinstance(body, dict) and len(body) > _MAX_FIELDS:
            raise InvalidInputError(
                "invalid_request",
                f"an object has {len(body):,} fields, most of them unknown; see /docs",
            )
        return body
