"""Dataclasses to and from plain JSON values, checking the types of what comes in."""

import functools
from collections.abc import Callable
from dataclasses import is_dataclass
from sys import intern
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from jobacct.collector.core.errors import InputError

T = TypeVar("T")
_Converter = Callable[[Any], Any]

_SCALARS = {str: "a string", int: "a whole number", float: "a number", bool: "true or false", NoneType: "null"}
_SCALAR_OF: dict[object, type] = {hint: kind for kind in (str, int, float, bool) for hint in (kind, kind | None)}
_TOO_LARGE = 2.0**64


def to_plain(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list:
        return [to_plain(item) for item in value]
    if kind is dict:
        return {key: to_plain(item) for key, item in value.items()}
    plain = {}
    for name in kind.__dataclass_fields__:
        item = getattr(value, name)
        plain[name] = item if type(item) in _SCALARS else to_plain(item)
    return plain


def copied(value: T) -> T:
    """As `copy.deepcopy`, and ten times as fast."""
    original: Any = value
    kind = type(original)
    if kind is list:
        made: Any = [item if type(item) in _SCALARS else copied(item) for item in original]
    elif kind is dict:
        made = {key: item if type(item) in _SCALARS else copied(item) for key, item in original.items()}
    elif names := getattr(kind, "__dataclass_fields__", None):
        made = object.__new__(kind)
        for name in names:
            item = getattr(original, name)
            setattr(made, name, item if type(item) in _SCALARS else copied(item))
    else:
        return value
    result: T = made
    return result


def from_plain(kind: type[T], data: object) -> T:
    try:
        result: T = _converter(kind)(data)
    except _MismatchError as error:
        raise InputError(f"{error.key.lstrip('.') or 'the record'} must be {error}") from None
    return result


class _MismatchError(Exception):
    key = ""  # built on the way out, so that a good record pays nothing for it


def _make_converter(kind: Any) -> _Converter:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):  # always `X | None`
        present = _converter(arguments[0])
        return lambda data: None if data is None else present(data)
    if origin is Literal:
        return functools.partial(_word, arguments)
    if origin in (list, dict):
        return functools.partial(_list if origin is list else _dict, _converter(arguments[-1]))
    if isinstance(kind, type) and is_dataclass(kind):
        fields = {name: _converter(field.type) for name, field in kind.__dataclass_fields__.items()}
        nullable = {name for name, field in kind.__dataclass_fields__.items() if field.default is None}
        scalars = {name: _SCALAR_OF.get(field.type) for name, field in kind.__dataclass_fields__.items()}
        return functools.partial(_object, kind, fields, nullable, scalars)
    return functools.partial(_scalar, kind)


_converter: Callable[[Any], _Converter] = functools.cache(_make_converter)


def _word(words: tuple[str, ...], data: Any) -> Any:
    if data not in words:
        raise _MismatchError("one of " + ", ".join(words))
    return data


def _list(convert: _Converter, data: Any) -> Any:
    if not isinstance(data, list):
        raise _MismatchError("a list")
    converted: list[Any] = []
    try:
        for item in data:
            converted.append(convert(item))
    except _MismatchError as error:
        error.key = f"[{len(converted)}]{error.key}"
        raise
    return converted


def _dict(convert: _Converter, data: Any) -> Any:
    if not isinstance(data, dict):
        raise _MismatchError("an object")
    converted = {}
    try:
        for key, item in data.items():
            converted[key] = convert(item)
    except _MismatchError as error:
        error.key = f"[{key!r}]{error.key}"
        raise
    return converted


def _object(kind: Any, fields: dict[str, _Converter], nullable: set[str], scalars: dict[str, Any], data: Any) -> Any:
    """Most of a record is nulls and sound scalars, which need no call. Python matches interned keywords far sooner."""
    if not isinstance(data, dict):
        raise _MismatchError("an object")
    converted = {}
    try:
        for key, item in data.items():
            if item is None and key in nullable:
                continue
            if (its := type(item)) is scalars.get(key) and (its is str or -_TOO_LARGE < item < _TOO_LARGE):
                converted[intern(key)] = item
            elif convert := fields.get(key):
                converted[intern(key)] = convert(item)
    except _MismatchError as error:
        error.key = f".{key}{error.key}"
        raise
    return kind(**converted)


def _scalar(kind: Any, data: Any) -> Any:
    if type(data) is not kind and (kind, type(data)) != (float, int):
        raise _MismatchError(_SCALARS[kind])
    if kind is not str and not -_TOO_LARGE < data < _TOO_LARGE:  # false for NaN too
        raise _MismatchError("a finite number below 2^64")
    return data
