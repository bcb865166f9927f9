"""The service's settings, declared once.

Each field is a `RAISE_` variable and a flag: `data_dir` is `RAISE_DATA_DIR` and `--data-dir`. A
field's description is the flag's help, and its title is the placeholder for the flag's value.
"""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from service.core.errors import InvalidInputError

EnsemblePolicy = Literal["raise", "raise-paper", "goodrl"]
PolicyName = Literal[
    EnsemblePolicy, "teacher", "gphh", "erl-dws", "eft", "eft-ranked", "heft", "peft", "est"
]
# These policies have model versions for each pool, and can learn online.
ENSEMBLE_POLICIES: tuple[str, ...] = get_args(EnsemblePolicy)
POLICY_NAMES: tuple[str, ...] = get_args(PolicyName)
LearnerMode = Literal["process", "thread", "external", "off"]
LogFormat = Literal["text", "json"]
# The values of a repeatable flag. Its variable separates them with spaces.
Words = Annotated[
    list[str], NoDecode, BeforeValidator(lambda v: v.split() if isinstance(v, str) else v)
]

VARIABLE_PREFIX = "RAISE_"
DEFAULT_POOL = "default"
DEFAULT_DATA_DIR = Path("raise-data")
DEFAULT_LEARNER_TIMEOUT = 1800


class CommonSettings(BaseSettings):
    """The settings that a server shares with its learner and its child processes."""

    model_config = SettingsConfigDict(
        env_prefix=VARIABLE_PREFIX,
        env_ignore_empty=True,
        validate_by_name=True,
        frozen=True,
        hide_input_in_errors=True,
    )

    data_dir: Path = Field(
        DEFAULT_DATA_DIR, description="Holds the journal and learned models, if there is no Redis."
    )
    redis_url: str | None = Field(
        None, repr=False, description="Keep everything in this Redis, which replicas can share."
    )
    policy: PolicyName = Field(
        "raise", description="The model or rule that decides. eft has the rules answer everything."
    )
    model: Path | None = Field(
        None, description="A folder that `train` wrote, in place of the shipped model."
    )
    learner_cpu: float = Field(
        0.5, ge=0.01, le=1, description="The share of one core that the learner may use."
    )
    window: int | None = Field(
        None, ge=2, description="Decisions in one learning window.  [default: the model's, 2048]"
    )
    changes: Words = Field(
        [],
        validation_alias="RAISE_SET",
        title="GROUP.NAME=VALUE",
        description="Change one of the model's settings, as in voting.aggregation=value. "
        "Repeatable.",
    )
    log_format: LogFormat = Field("text", description="Log lines of text, or JSON objects.")

    @property
    def all_changes(self) -> list[str]:
        """The changes to the model's settings, including `--window`."""
        return [*self.changes, f"update.window={self.window}"] if self.window else self.changes


class LearnerSettings(CommonSettings):
    """The settings of `learn`."""

    policy: EnsemblePolicy = Field("raise", description="What the server runs.")


class Settings(CommonSettings):
    """The settings of `serve`."""

    host: str = Field("127.0.0.1", description="Address to bind.")
    port: int = Field(8000, ge=0, le=65535, description="Port to bind. 0 takes any free port.")
    learner: LearnerMode = Field(
        "process",
        description="Where learning runs: a child process, a thread, `learn`, or nowhere.",
    )
    learner_timeout: int = Field(
        DEFAULT_LEARNER_TIMEOUT,
        ge=1,
        title="SECONDS",
        description="Start the learner again if one of its steps takes this long.",
    )
    abandon_after: int = Field(
        86_400,
        ge=1,
        title="SECONDS",
        description="Drop a workflow that is silent for this long past its expected finishes.",
    )
    engine_timeout: float = Field(
        30,
        gt=0,
        le=1e9,
        title="SECONDS",
        description="An engine loses its turn in the line after this long without a /dispatch.",
    )
    snapshot_every: int = Field(
        4096,
        ge=1,
        title="KIB",
        description="Take a pool's snapshot each time that its journal has grown by this much.",
    )
    max_unfinished_tasks: int = Field(
        1_000_000,
        ge=1,
        description="Refuse new tasks while a pool has this many unfinished ones.",
    )
    no_forecasts: bool = Field(
        False,
        description="Never simulate a pool forward. Expected finishes then go by critical paths.",
    )
    advertise_url: str | None = Field(
        None, description="Where engines reach this replica.  [default: from --host and --port]"
    )
    api_key: Words = Field([], repr=False, description="A bearer key for every route. Repeatable.")
    read_key: Words = Field([], repr=False, description="A key that may only read. Repeatable.")
    keys_file: Path | None = Field(
        None, description="A TOML file of named keys, which can be limited to pools and an owner."
    )
    allow_no_key: bool = Field(
        False,
        description="Bind beyond loopback without a key, so that anyone there can use the service.",
    )

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.keys_file)

    @property
    def public_url(self) -> str:
        """The URL to which other replicas redirect requests for this replica's pools."""
        return self.advertise_url or http_url(self.host, self.port)

    @field_validator("advertise_url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if not url:
            return None
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and not {*"@?# "} & {*url}
        if not (is_plain and parts.scheme in ("http", "https") and parts.hostname):
            raise InvalidInputError("invalid_url", "write --advertise-url as http://HOST:PORT")
        return url.rstrip("/")

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for flag, keys in (("--api-key", self.api_key), ("--read-key", self.read_key)):
            if not all(key and key.isprintable() and " " not in key for key in keys):
                raise InvalidInputError(
                    "invalid_api_key",
                    f"{flag} is empty, or has a space or a line break; mend or remove it",
                )
        if self.read_key and not self.has_keys:
            raise InvalidInputError(
                "no_api_key", "--read-key guards nothing alone; add an --api-key"
            )
        return self


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
