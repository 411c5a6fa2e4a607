"""The name and the tags that a user gives a step."""

import re
from collections.abc import Iterable, Mapping

from jobacct.collector.core.errors import InputError

MOST_TAGS = 32
_LONGEST = 256


def labels_of(name: object, tags: Mapping[str, str] | None) -> list[tuple[str, object]]:
    """As fields of the record."""
    if name is not None and not (_is_text(name) and name):
        raise InputError(f"a name must be text of 1 to {_LONGEST} characters; shorten it, or leave it out")
    if not isinstance(tags := tags or {}, Mapping) or len(tags) > MOST_TAGS:
        raise InputError(f"a step can have up to {MOST_TAGS} tags, each a key with a value; give fewer")
    for key, value in tags.items():
        if not (isinstance(key, str) and re.fullmatch(r"[\w.-]{1,64}", key)):
            raise InputError(f"{str(key)[:80]!r} is not a tag's key: use up to 64 letters, digits, '_', '.' or '-'")
        if not _is_text(value):
            raise InputError(f"the value of the tag {key!r} must be text of up to {_LONGEST} characters")
    return [("name", name)] * (name is not None) + [("tags", dict(tags))] * bool(tags)


def parse_tags(words: Iterable[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise InputError(f"{word[:80]!r} is not a tag: write KEY=VALUE, as in solver=cg")
        if tags.setdefault(key, value) != value:
            raise InputError(f"the tag {key[:80]!r} has two values; give each key once")
    return tags


def _is_text(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST and "\0" not in value
