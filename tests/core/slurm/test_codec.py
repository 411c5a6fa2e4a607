import fcntl
import os
import pickle
import random
import struct
import threading
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobacct.collector import slurm
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.slurm.codec import LONGEST_RECORD, MOST_TRES
from jobacct.collector.core.slurm.record import complete_table
from jobacct.collector.core.slurm.wire import INFINITE64, NO_VAL64, PROTOCOLS, parse_release
from jobacct.collector.slurm import AcctRecord, DecodeError, EnergyRecord, Extreme, Tally, Tres, TresUsage
from tests.support.slurm_oracle import SITE_TRES, random_record

releases = st.sampled_from([name for name in PROTOCOLS if name >= "20.11"])
counts = st.none() | st.integers(0, NO_VAL64)
extremes = st.builds(Extreme, counts, counts, counts)
tallies = st.builds(Tally, extremes, extremes, counts)
times = st.integers(0, 2**32 * 10**6 - 1)
slots = st.lists(
    st.builds(TresUsage, st.integers(1, 2**32 - 1), tallies, tallies), max_size=3, unique_by=lambda s: s.id
)
records = st.builds(
    AcctRecord, times, times, st.none() | st.integers(1, 2**32 - 1), st.none() | st.integers(0, 2**63), slots.map(tuple)
)
NAMED = slurm.pack(AcctRecord.new(tres=slurm.STANDARD_TRES))


@given(records, releases)
def test_round_trip(record, release):
    assert slurm.unpack(slurm.pack(record, release), release) == record
    named = replace(record, tres_table=complete_table(record.usage))
    assert slurm.unpack_frame(slurm.pack_frame(record, release), release) == named


@given(st.lists(st.tuples(st.integers(1, len(NAMED) - 1), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_bytes_are_refused_or_kept_exactly(changes):
    data = bytearray(NAMED)
    for offset, byte in changes:
        data[offset] = byte
    try:
        record = slurm.unpack(bytes(data))
    except DecodeError as error:
        assert f"offset {error.offset}:" in str(error)
    else:
        assert slurm.pack(record) == data


def test_layout():
    data = slurm.pack(replace(AcctRecord.new(), user_us=3_000_007, cpu_frequency_khz=9, energy_joules=None))
    assert len(data) == 101 + 116 * 8
    assert struct.unpack_from(">BQIQIIQI8II", data) == (1, 3, 7, 0, 0, 9, NO_VAL64, 8, *range(1, 9), 2**32 - 2)
    assert len(slurm.pack(AcctRecord.new(), "20.11")) == len(data) - 8


def patched(data, offset, number):
    return data[:offset] + struct.pack(">I", number) + data[offset + 4 :]


@pytest.mark.parametrize(
    ("data", "offset", "problem"),
    [
        (patched(NAMED, 9, 10**6), 9, "microseconds is 1000000"),
        (patched(NAMED, 37, 2**32 - 1), 37, "above the limit"),
        (patched(NAMED, 37, MOST_TRES), 41, "truncated"),
        (patched(NAMED, 49, 1), 49, "id 1 appears twice"),
        (patched(NAMED, 73, 2**32 - 1), 73, "tres_list has 4294967295 entries"),
        (patched(NAMED, 93, 99), 93, "tres_ids lacks it"),
        (patched(NAMED, 97, 2**30), 97, "above the limit"),
        (patched(NAMED, 105, 0x63707521), 105, "one NUL"),
        (patched(slurm.pack(AcctRecord.new()), 77 + 68, 7), 77 + 68, "in_max_nodeid has 7 entries"),
        (patched(slurm.pack(AcctRecord.new()), 77, 2**31), 77, "in_max has 2147483648 entries"),
        (NAMED + b"\0", len(NAMED), "1 more bytes"),
        (b"\0\0", 1, "1 more bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_offset_and_allocate_little(data, offset, problem):
    tracemalloc.start()
    try:
        with pytest.raises(DecodeError, match=problem) as refusal:
            slurm.unpack(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert (refusal.value.cause, refusal.value.fix) == (str(refusal.value), None)
    assert refusal.value.offset == pickle.loads(pickle.dumps(refusal.value)).offset == offset


def test_a_record_inside_a_message():
    record = AcctRecord.new(1, 2)
    assert slurm.unpack_from(b"head\x07" + slurm.pack(record)[1:] + b"tail", 4) == (record, 4 + 1029)


def test_the_largest_record_fits_a_frame():
    record = AcctRecord.new(tres=[Tres(index, "t" * 255, "n" * 255) for index in range(MOST_TRES)])
    assert slurm.unpack_frame(slurm.pack_frame(record)) == record


@pytest.mark.parametrize(
    "record",
    [
        AcctRecord(user_us=-1),
        AcctRecord(energy_joules=NO_VAL64),
        AcctRecord.new().with_sample(2, INFINITE64),
        AcctRecord.new().with_sample(2, 2**64),
        AcctRecord.new().with_sample(2, 1.5),
        AcctRecord.new(tres=[Tres(9, "a\0b")]),
        AcctRecord(usage=(TresUsage(1), TresUsage(1))),
        replace(AcctRecord.new(), tres_table=SITE_TRES),
    ],
)
def test_what_the_wire_cannot_hold_is_not_packed(record):
    with pytest.raises(InputError):
        slurm.pack(record)


@pytest.mark.parametrize("value", ["22.05", "22.05.8", " slurm-wlm 22.05.8-4+deb12u3", "v22.05", 9728, "9728"])
def test_release_names(value):
    assert parse_release(value) == "22.05"


@pytest.mark.parametrize("value", ["", "22", "22.5", "22.050", "20.02", "26.11", "latest", 9729])
def test_an_unknown_release_is_refused(value):
    with pytest.raises(InputError, match=r"use one of 20\.11, .*26\.05"):
        slurm.pack(None, value)


def test_the_three_energy_layouts():
    record = EnergyRecord(1, 2, 3, 4, 5, 6, 7, base_watts=8)
    for release, data, lost in (
        ("18.08", struct.pack(">QIQIQq", 1, 8, 3, 4, 5, 6), ("average_watts", "slurmd_start_unix_s")),
        ("24.05", struct.pack(">QIQIQq", 1, 2, 3, 4, 5, 6), ("base_watts", "slurmd_start_unix_s")),
        ("24.11", struct.pack(">QIQIQqq", 1, 2, 3, 4, 5, 6, 7), ("base_watts",)),
    ):
        assert slurm.pack_energy(record, release) == data
        assert slurm.unpack_energy(data, release) == replace(record, **dict.fromkeys(lost))
        assert slurm.unpack_energy(slurm.pack_energy(EnergyRecord(), release), release) == EnergyRecord()
        for damaged in data[:-1], data + b"\0":
            with pytest.raises(DecodeError):
                slurm.unpack_energy(damaged, release)


@pytest.mark.parametrize("blocking", [True, False])
def test_records_cross_a_pipe_that_is_smaller_than_they_are(blocking):
    table = [Tres(index, "gres", str(index)) for index in range(1, 100)]
    sent = [replace(random_record(random.Random(seed), table), tres_table=tuple(table)) for seed in range(3)] + [None]
    source, sink = os.pipe2(0 if blocking else os.O_NONBLOCK)
    fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 4096)

    def send():
        with open(sink, "wb") as stream:
            for record in sent:
                slurm.write_record(sink, record)
            stream.write(b"rest")

    sender = threading.Thread(target=send)
    sender.start()
    with open(source, "rb") as stream:
        assert [slurm.read_record(source) for _ in sent] == sent
        sender.join()
        assert stream.read() == b"rest"
        with pytest.raises(EOFError):
            slurm.read_record(source)


@pytest.mark.parametrize(
    ("data", "closed", "offset"),
    [
        (struct.pack("=i", -1), False, 0),
        (struct.pack("=i", 0), False, 0),
        (struct.pack("=i", LONGEST_RECORD + 1), False, 0),
        (b"\1\0", True, 0),
        (slurm.pack_frame(AcctRecord.new())[:100], True, 100),
    ],
    ids=["negative", "empty", "oversized", "half a header", "half a record"],
)
def test_a_bad_frame_is_refused_without_waiting_for_it(data, closed, offset):
    source, sink = os.pipe()
    with open(source, "rb"), open(sink, "wb", buffering=0) as stream:
        stream.write(data)
        if closed:
            stream.close()
        with pytest.raises(DecodeError) as refusal:
            slurm.read_record(source)
    assert refusal.value.offset == offset
