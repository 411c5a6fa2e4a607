"""Dataclasses to and from plain JSON values, checking the types of what comes in."""

import functools
from collections.abc import Callable
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from jobacct.collector.core.errors import InputError

T = TypeVar("T")
_Converter = Callable[[Any], Any]

_SCALARS = {str: "a string", int: "a whole number", float: "a number", bool: "true or false", NoneType: "null"}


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
        item = _converter(arguments[-1])
        return functools.partial(_list, item) if origin is list else lambda data: _each(data, lambda _: item, "[{!r}]")
    if isinstance(kind, type) and is_dataclass(kind):
        fields = {name: _converter(field.type) for name, field in kind.__dataclass_fields__.items()}
        nullable = {name for name, field in kind.__dataclass_fields__.items() if field.default is None}
        return functools.partial(_object, kind, fields, nullable)
    return functools.partial(_scalar, kind)


_converter: Callable[[Any], _Converter] = functools.cache(_make_converter)


def _word(words: tuple[str, ...], data: Any) -> Any:
    if data not in words:
        raise _MismatchError("one of " + ", ".join(words))
    return data


def _list(convert: _Converter, data: Any) -> Any:
    if not isinstance(data, list):
        raise _MismatchError("a list")
    return list(_each(dict(enumerate(data)), lambda _: convert, "[{}]").values())


def _object(kind: Any, fields: dict[str, _Converter], nullable: set[str], data: Any) -> Any:
    if isinstance(data, dict):  # half of a record is null
        data = {key: item for key, item in data.items() if item is not None or key not in nullable}
    return kind(**_each(data, fields.get, ".{}"))


def _each(data: Any, converter_of: Callable[[Any], _Converter | None], label: str) -> dict[Any, Any]:
    if not isinstance(data, dict):
        raise _MismatchError("an object")
    converted = {}
    try:
        for key, item in data.items():
            if convert := converter_of(key):
                converted[key] = convert(item)
    except _MismatchError as error:
        error.key = label.format(key) + error.key
        raise
    return converted


def _scalar(kind: Any, data: Any) -> Any:
    if type(data) is not kind and (kind, type(data)) != (float, int):
        raise _MismatchError(_SCALARS[kind])
    if kind is not str and not -(2**64) < data < 2**64:  # false for NaN too
        raise _MismatchError("a finite number below 2^64")
    return data
