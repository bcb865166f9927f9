"""Training state in one safetensors file, so that a stopped run can resume."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy

from model_store import write_atomically
from service.core.errors import InvalidInputError
from service.policies.arrays import Floats


class Checkpoint(NamedTuple):
    """Named groups of named arrays, and a little JSON."""

    groups: dict[str, dict[str, Floats]]
    notes: dict[str, Any]

    def save(self, path: Path) -> None:
        arrays = {
            f"{group}/{name}": array
            for group, members in self.groups.items()
            for name, array in members.items()
        }
        write_atomically(path, safetensors.numpy.save(arrays, {"notes": json.dumps(self.notes)}))

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        groups: dict[str, dict[str, Floats]] = {}
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118
                    group, name = key.split("/", 1)
                    groups.setdefault(group, {})[name] = file.get_tensor(key)
                return cls(groups, json.loads(file.metadata()["notes"]))
        except safetensors.SafetensorError as error:
            raise InvalidInputError(
                "damaged_checkpoint", f"{path} is damaged ({error}); delete it to redo that part"
            ) from error
