"""What users write: the `[raise]` section of Airflow's configuration, and `executor_config`."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ByteSize, ConfigDict, Field, Json, ValidationError, model_validator

from raise_client import ConfigurationError, bodies
from raise_client.adapters import Settings

_Amount = Annotated[float, Field(ge=0, le=1e15)]
_Positive = Annotated[float, Field(ge=1e-3, le=1e6)]
_Name = Annotated[str, Field(min_length=1, max_length=200)]
_Labels = Annotated[tuple[_Name, ...], Field(max_length=32)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


_Model = TypeVar("_Model", bound=_Strict)


class Resources(BaseModel):
    """Amounts by name. `memory` may have a unit, as in "8 GiB"."""

    model_config = ConfigDict(extra="allow", frozen=True)
    __pydantic_extra__: dict[str, _Amount] = Field(init=False)

    memory: ByteSize = ByteSize(0)
    gpu: int = Field(default=0, ge=0, le=1024)

    @model_validator(mode="after")
    def _refuse_slots(self) -> Self:
        if "slots" in self.__pydantic_extra__:
            raise ValueError("slots are not a resource")
        return self

    @property
    def amounts(self) -> dict[str, float]:
        return {name: amount for name, amount in self.model_dump().items() if amount}


class Needs(_Strict):
    """What a task asks for in `executor_config["raise"]`."""

    slots: int = Field(default=1, ge=1, le=4096)
    resources: Resources = Resources()
    labels: _Labels = ()
    workload: _Amount | None = None
    size: _Amount | None = None

    @classmethod
    def of(cls, executor_config: Mapping[str, Any] | None) -> "Needs":
        """Read a task's needs. A wrong value raises `ConfigurationError`."""
        return _parse(cls, (executor_config or {}).get("raise", {}), 'executor_config["raise"]')

    @property
    def are_special(self) -> bool:
        """Whether some worker of the task's queue might be unable to run it."""
        return bool(self.slots > 1 or self.labels or self.resources.amounts)


class WorkerTraits(_Strict):
    """What Celery cannot tell of a worker."""

    kind: _Name | None = None
    speed: _Positive | None = None
    resources: Resources = Resources()
    labels: _Labels = ()


class Options(_Strict):
    """The `[raise]` section."""

    url: str
    pool: _Name = "airflow"
    engine: _Name = "airflow"
    api_key: str | None = Field(default=None, repr=False)
    timeout: _Positive = 5.0
    workers: Json[dict[str, WorkerTraits]] = Field(default_factory=dict)
    worker_check_interval: _Positive = 5.0
    share_by_owner: bool = True

    @classmethod
    def of(cls, section: Mapping[str, str]) -> "Options":
        """Read the section. A wrong value raises `ConfigurationError`."""
        given = {name: value for name, value in section.items() if value}
        options = _parse(cls, given, "the [raise] section of Airflow's configuration")
        options.session_settings()
        return options

    def session_settings(self) -> Settings:
        return Settings(
            self.url.replace(",", " ").split(),
            pool=self.pool,
            engine=self.engine,
            api_key=self.api_key,
            timeout=self.timeout,
            owns_machines=True,
        )

    def machine(self, name: str, slots: int, queues: frozenset[str]) -> bodies.Machine:
        """Describe a worker, with the traits of the first pattern that matches its name."""
        matching = (each for pattern, each in self.workers.items() if fnmatchcase(name, pattern))
        traits = next(matching, WorkerTraits())
        return {
            "id": name,
            "slots": slots,
            "kind": traits.kind,
            "speed": traits.speed,
            "resources": traits.resources.amounts,
            "labels": sorted({*traits.labels, *map(queue_label, queues)}),
        }


def queue_label(queue: str) -> str:
    """Return the label that a queue's workers have, and that its tasks need."""
    return f"queue:{queue}"[:200]


def _parse(model: type[_Model], given: object, where: str) -> _Model:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problems = []
        for each in error.errors():
            is_unknown = each["type"] == "extra_forbidden"
            problem = "there is no such setting" if is_unknown else each["msg"]
            problems.append(f"{'.'.join(map(str, each['loc'])) or 'its value'}: {problem}")
        detail = f"{where} is wrong. {'; '.join(problems)}"
        raise ConfigurationError("invalid_setting", detail) from None
