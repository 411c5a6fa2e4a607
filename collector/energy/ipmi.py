"""A BMC's power reading, through python-ipmi. It may block, so it runs in the reader process."""

import contextlib
import re
from typing import Any

import pyipmi
from pyipmi.errors import CompletionCodeError, DecodingError
from pyipmi.interfaces import create_interface
from pyipmi.sdr import SdrCommon, SdrFullSensorRecord

from jobacct.collector.config import Settings
from jobacct.collector.energy.catalog import bmc_password
from jobacct.collector.energy.source import BadReadingError, NoSensorError, Sample, checked_watts

_BMC = 0x20
_UNIT_WATTS = 6
_DCMI_MODES = {"dcmi": 1, "dcmi_enhanced": 2}
_DCMI_MEASURING = 0x40
_MOST_RECORDS = 4096  # a BMC's list can loop
_WHOLE_NODE = r"(?i)sys|total|node|platform|consum|^power( meter)?$"


def _connect(settings: Settings) -> Any:
    if settings.ipmi_host:
        kind = "rmcpplus" if settings.ipmi_interface == "lanplus" else "rmcp"
        # No keep-alive: it would be a second query in flight. A session that lapses is opened again.
        bmc = pyipmi.create_connection(create_interface(kind, keep_alive_interval=0, max_retries=1))
        bmc.session.set_session_type_rmcp(settings.ipmi_host, settings.ipmi_port)
        bmc.session.set_auth_type_user(settings.ipmi_user or "", bmc_password(settings))
        bmc.session.set_priv_level("user")
    else:
        bmc = pyipmi.create_connection(create_interface("ipmidev", settings.ipmi_device, settings.energy_timeout))
    bmc.target = pyipmi.Target(ipmb_address=_BMC)
    bmc.open()
    return bmc


class Ipmi:
    def __init__(self, settings: Settings, memo: list[str] | None = None) -> None:
        """`memo` is that of an earlier reader of this BMC. Listing a BMC's sensors can take many seconds."""
        self._bmc = _connect(settings)
        try:
            self.memo = memo or self._find_sensors(settings.ipmi_sensors)
        except Exception:
            self.close()
            raise
        self._sensors = [
            item if item in _DCMI_MODES else SdrCommon.from_data(bytes.fromhex(item)) for item in self.memo
        ]

    def _find_sensors(self, wanted: tuple[str, ...]) -> list[str]:
        """DCMI modes, and sensor records in hexadecimal."""
        if wanted:
            records = [] if all(name.lower() in _DCMI_MODES for name in wanted) else self._watt_records()
            return [name.lower() if name.lower() in _DCMI_MODES else _pick(records, name) for name in wanted]
        with contextlib.suppress(BadReadingError, CompletionCodeError, DecodingError):
            self._dcmi_watts("dcmi")
            return ["dcmi"]
        with contextlib.suppress(CompletionCodeError):
            if records := self._watt_records():
                best = next((r for r in records if re.search(_WHOLE_NODE, _label(r))), records[0])
                return [bytes(best.data).hex()]
        return ["dcmi"]  # nothing else is on offer, and it may yet begin to measure

    def _watt_records(self) -> list[Any]:
        records = (record for _, record in zip(range(_MOST_RECORDS), self._bmc.sdr_repository_entries(), strict=False))
        return [
            record
            for record in records
            if isinstance(record, SdrFullSensorRecord) and record.units_2 == _UNIT_WATTS and record.owner_id == _BMC
        ]

    def _dcmi_watts(self, mode: str) -> float:
        reply = self._bmc.get_power_reading(_DCMI_MODES[mode])
        if not reply.reading_state & _DCMI_MEASURING:
            raise BadReadingError("the BMC says that DCMI power measurement is inactive")
        return checked_watts(reply.current_power)

    def _sensor_watts(self, record: Any) -> float:
        reply = self._bmc.send_message_by_name("GetSensorReading", sensor_number=record.number, lun=record.owner_lun)
        # Despite the library's name for it, the second bit is set while the sensor is scanned.
        if reply.config.initial_update_in_progress or not reply.config.sensor_scanning_disabled:
            raise BadReadingError(f"the BMC has no reading for {_label(record)!r}")
        return float(record.convert_sensor_raw_to_value(reply.sensor_reading))

    def read(self) -> Sample:
        try:
            # One of two supplies may rightly read 0 W, so only the sum of sensors has to be plausible.
            watts = sum(self._dcmi_watts(s) if isinstance(s, str) else self._sensor_watts(s) for s in self._sensors)
        except CompletionCodeError as error:
            raise BadReadingError(f"the BMC refused the power reading with code {error.cc:#x}") from error
        return Sample(watts=watts, detail="+".join(s if isinstance(s, str) else _label(s) for s in self._sensors))

    def close(self) -> None:
        """A BMC has few session slots, and frees an abandoned one only after a minute."""
        with contextlib.suppress(Exception):
            self._bmc.close()


def _label(record: Any) -> str:
    return str(record.device_id_string).strip("\0 ")


def _pick(records: list[Any], name: str) -> str:
    for record in records:
        if name.lower() in (_label(record).lower(), str(record.id)):
            return bytes(record.data).hex()
    known = ", ".join(f"{_label(record)!r} ({record.id})" for record in records[:8]) or "none"
    raise NoSensorError(f"the BMC has no watt sensor {name!r}", f"correct ipmi_sensors (it has: {known})")
