"""Checks data against a model, and words what is wrong by key path and line."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import AliasChoices, BaseModel, ValidationError
from pydantic_core import ErrorDetails

from sidecar.config.document import Place, dotted
from sidecar.config.model import Invalid
from sidecar.errors import Fault

ModelT = TypeVar("ModelT", bound=BaseModel)

_EXPECTED = {
    "model_type": "must be a mapping of keys to values",
    "dict_type": "must be a mapping of keys to values",
    "tuple_type": "must be a list",
    "list_type": "must be a list",
    "frozen_set_type": "must be a list",
    "string_type": "must be text",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "int_parsing": "must be a whole number",
    "int_type": "must be a whole number",
    "float_parsing": "must be a number",
    "float_type": "must be a number",
}


def validate(model: type[ModelT], data: Any, place: Place, folder: Path | None = None) -> ModelT:
    """`data` is the value at `place`, resolved. No message repeats a value, since any of them may be a secret."""
    try:
        return model.model_validate({} if data in (None, "") else data, context={"folder": folder})
    except ValidationError as error:
        problems = dict.fromkeys(_describe(details, model, place) for details in error.errors())
        raise Fault(" ".join(list(problems)[:5])) from None
    except Exception as bug:  # A validator's bug must cost one entry, and not the whole reload.
        raise Fault(f"{place}: checking it failed with {type(bug).__name__}. Check its values' types.") from bug


def _describe(details: ErrorDetails, model: type[BaseModel], place: Place) -> str:
    path, cause = details["loc"], details.get("ctx", {}).get("error")
    if isinstance(cause, Invalid):
        path, problem = (*path, *cause.key), str(cause)
    elif details["type"] == "missing":
        # Higress's own words for a missing key.
        is_section = len(path) == 1 and any(_models(_keys(model).get(str(path[0]))))
        problem = f"missing {dotted(path)}{' configuration' if is_section else ''}. Add it"
    elif details["type"] == "extra_forbidden":
        known = _keys(model)
        for key in (key for key in path[:-1] if isinstance(key, str)):
            known = {name: kind for inner in _models(known.get(key)) for name, kind in _keys(inner).items()}
        problem = f"unknown key. {_suggestion(str(path[-1]), known)}"
    else:
        problem = _EXPECTED.get(details["type"]) or str(cause or details["msg"]).replace("Input should", "must")
    return f"{place.at(*path)}: {problem}{'' if problem.endswith(('.', '?')) else '.'}"


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_form = {_bare(name): name for name in known}
    return next((by_form[form] for form in get_close_matches(_bare(word), by_form, 1, cutoff)), None)


def _bare(name: str) -> str:
    return "".join(filter(str.isalnum, name[:100].lower()))


def unknown_keys(annotation: Any, place: Place) -> Iterator[tuple[Place, str]]:
    """Each key below `place` that its model lacks, with a warning that offers the nearest known one."""
    value, models = place.value, list(_models(annotation))
    if not models or any(model.model_config.get("extra") == "allow" for model in models):
        return
    if isinstance(value, list):
        for index in range(len(value)):
            yield from unknown_keys(annotation, place.at(index))
    elif isinstance(value, dict):
        known = {key: inner for model in models for key, inner in _keys(model).items()}
        for key in value:
            if key in known:
                yield from unknown_keys(known[key], place.at(key))
            else:
                yield place.at(key), unknown_key_warning(place.at(key), known)


def unknown_key_warning(place: Place, known: Collection[str]) -> str:
    return f"{place}: unknown key, so it is ignored. {_suggestion(str(place.path[-1]), known)}"


def _suggestion(key: str, known: Collection[str]) -> str:
    guess = nearest(key, known)
    return f"Did you mean {guess}?" if guess else f"The known keys there are: {', '.join(known) or 'none'}."


def _keys(model: type[BaseModel]) -> dict[str, Any]:
    keys = {}
    for name, info in model.model_fields.items():
        alias = info.validation_alias
        for key in alias.choices if isinstance(alias, AliasChoices) else [alias or name]:
            keys[str(key)] = info.annotation
    return keys


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    origin = get_origin(annotation)
    if origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    elif origin not in (dict, Mapping):  # The keys of a free mapping are the user's own.
        for argument in get_args(annotation):
            yield from _models(argument)
