"""Users and groups, by name or by number."""

import pytest

from jobacct.collector.core.errors import InputError
from jobacct.collector.host.users import gid_of, uid_of

pytestmark = pytest.mark.parametrize("id_of", [uid_of, gid_of])


@pytest.mark.parametrize(("text", "number"), [("root", 0), ("1500000513", 1500000513), ("4294967294", 2**32 - 2)])
def test_a_name_or_any_32_bit_id_is_taken(id_of, text, number):
    assert id_of(text) == number


@pytest.mark.parametrize("text", ["no such", "", "-1", "4294967295", "9999999999", "9" * 30, "a\0b", "\u0663"])
def test_anything_else_is_refused(id_of, text):
    with pytest.raises(InputError, match="there is no"):
        id_of(text)
