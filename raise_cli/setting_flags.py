"""Derives Typer's flags from the fields of `service.settings`."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from service.settings import VARIABLE_PREFIX, CommonSettings


def flag_for(name: str, model: type[CommonSettings] = CommonSettings, env: bool = True) -> Any:
    """Return the Typer option for a setting. Without `env`, it ignores the setting's variable."""
    field = model.model_fields[name]
    variable = str(field.validation_alias or VARIABLE_PREFIX + name.upper())
    return typer.Option(
        "--" + variable.removeprefix(VARIABLE_PREFIX).lower().replace("_", "-"),
        envvar=variable if env else None,
        help=field.description,
        metavar=field.title,
        min=next((bound.ge for bound in field.metadata if hasattr(bound, "ge")), None),
        max=next((bound.le for bound in field.metadata if hasattr(bound, "le")), None),
    )


def with_setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, its settings, by one flag for each of their fields."""
    first, *other_parameters = signature(command).parameters.values()
    model: type[CommonSettings] = first.annotation

    @wraps(command)
    def run(**values: Any) -> None:
        try:
            settings = model(**{name: values.pop(name) for name in model.model_fields})
        except ValidationError as error:  # Typer's own range check lets NaN through.
            problem = error.errors()[0]
            flag = "--" + str(problem["loc"][0]).replace("_", "-")
            raise typer.BadParameter(problem["msg"], param_hint=repr(flag)) from None
        command(settings, **values)

    flags = [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=field.default,
            annotation=Annotated[field.annotation, flag_for(name, model)],
        )
        for name, field in model.model_fields.items()
    ]
    run.__signature__ = Signature([*flags, *other_parameters])  # type: ignore[attr-defined]
    return run
