"""Finds the model that the user names among those that the service knows."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fitroom.core.caller import Caller
from fitroom.core.options import OPTIONS
from fitroom.launch.request import Request
from fitroom.service.protocol import LoadedModel


def best_match(models: Iterable[LoadedModel], request: Request) -> LoadedModel | None:
    """Return a model that has all that the request asks for. A loaded one comes first."""
    variables = Caller.this_process().engine_variables
    matching = (
        model
        for model in models
        if model.is_shared
        and is_named(model, request.ref)
        and variables.items() <= model.variables.items()
        and _has_options(model, request)
    )
    return max(matching, key=preference, default=None)


def preference(model: LoadedModel) -> tuple[bool, bool, bool]:
    return not model.phase.is_down, model.is_current, model.is_shared


def is_named(model: LoadedModel, name: str) -> bool:
    names = (model.id, model.launch.model.ref, model.request.ref)
    is_same = name.casefold() in (each.casefold() for each in names)
    return is_same or _is_same_file(name, model.launch.model.path)


def _has_options(model: LoadedModel, request: Request) -> bool:
    launch = model.launch
    if replace(request, ref=model.request.ref) == model.request and request.options:
        return True  # A step-down may have changed them since.
    if request.profile and request.profile != model.request.profile:
        return False
    if launch.engine.traits.has_own_address and not request.engine:
        return False  # A prompt leaves this computer only where that is asked for.
    given = {**request.options, **request.amendments}
    engine = given.pop("engine", None)
    if engine and engine not in (launch.engine.name, launch.options.engine):
        program = next(iter(launch.engine.server), None)
        if not _is_same_file(engine, program):
            return False
    return all(
        value in (getattr(launch.options, key), getattr(launch.plan.options, key))
        for key, value in given.items()
        if key in OPTIONS
    )


def _is_same_file(text: str, other: Path | str | None) -> bool:
    with suppress(OSError, ValueError):
        return other is not None and Path(text).samefile(other)
    return False
