"""Checking one table of a config against the schema or function that will receive it."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from jaxel.runtime.checks import suggestion
from jaxel.runtime.precision import is_traced

Schema = TypeVar("Schema", bound=msgspec.Struct)
Table = dict[str, Any]
Values = float | list[float] | dict[str, float]
"""One number for every parameter, a number for each, or numbers by name."""
Truth = float | str | list[float | str] | dict[str, float | str]
"""As `Values`, where text stands for a number that the data's source knows."""

_MAY_BE_TRACED = ("level", "null", "truth")


class ConfigError(ValueError):
    """A fault in a config, found before any work starts."""


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Adds `place` to the message of any fault that reading it reveals."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise ConfigError(f"{place}: {error}") from error


def in_cell(point: Mapping[str, Any]) -> contextlib.AbstractContextManager:
    place = ", ".join(f"{axis} = {value}" for axis, value in point.items())
    return within(f"at {place}") if point else contextlib.nullcontext()


def refuse_unknown(keys: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for key in keys:
        if key not in known:
            raise ValueError(f"unknown key {key!r}: {suggestion(key, known)}")


def choice(value: Any, known: Iterable[str], key: str) -> str:
    """The entry of `known` that `value` names, in any letter case."""
    by_lower_case = {name.lower(): name for name in known}
    if not isinstance(value, str) or value.strip().lower() not in by_lower_case:
        raise ValueError(f"unknown {key} {value!r}: {suggestion(str(value), by_lower_case.values())}")
    return by_lower_case[value.strip().lower()]


def one_of(table: Table, keys: Iterable[str], others: Iterable[str]) -> str:
    """Which of the mutually exclusive `keys` the table has."""
    keys = list(keys)
    present = [key for key in keys if key in table]
    if not present:  # Most likely one of them is misspelt.
        refuse_unknown([key for key in table if "did you mean" in suggestion(key, keys)], [*keys, *others])
    if len(present) != 1:
        raise ValueError(
            f"give exactly one of {', '.join(keys)}" + (f", not {' and '.join(present)}" if present else "")
        )
    return present[0]


def parse(
    table: Table, schema: type[Schema], receiver: Callable | None = None, skip: int = 0
) -> tuple[Schema, Table]:
    """The fields of `schema`, and the other keys, which `receiver` must accept after `skip` arguments."""
    fields = schema.__struct_fields__
    extras = {key: value for key, value in table.items() if key not in fields}
    arguments = list(inspect.signature(receiver).parameters.values())[skip:] if receiver else []
    named = [one for one in arguments if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    if not any(one.kind == one.VAR_KEYWORD for one in arguments):
        refuse_unknown(extras, [*fields, *(one.name for one in named if one.name != "validate_args")])
    own = {key: table[key] for key in fields if key in table}
    # Traced numbers stand for those of many cells, each of which has been checked.
    traced = {key: own.pop(key) for key in _MAY_BE_TRACED if key in own and is_traced(own[key])}
    try:
        parsed = msgspec.structs.replace(msgspec.convert(own, schema), **traced)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        if not path:
            raise ValueError(
                problem.replace("Object missing required field", "missing key").replace("`", "'")
            ) from None
        key = path.rstrip("`").split("[")[0]
        raise ValueError(f"bad value {key} = {table[key]!r}: {problem.replace('`', '').lower()}") from None
    if missing := [one.name for one in named if one.default is one.empty and one.name not in extras]:
        raise ValueError(f"missing key {missing[0]!r}")
    return parsed, extras


def call_with(function: Callable, settings: Mapping[str, Any], *arguments: Any) -> Any:
    """Calls a constructor, turning whatever it raises into a message that shows the settings."""
    try:
        return function(*arguments, **settings)
    except (TypeError, ValueError, AssertionError, NotImplementedError) as error:
        shown = ", ".join(f"{key} = {value!r}" for key, value in settings.items() if key != "validate_args")
        raise ValueError(f"bad value among {shown or 'the settings'}: {error}") from None
