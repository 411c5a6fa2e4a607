"""A BMC's power reading, through python-ipmi. It may block, so it runs in the reader process."""

import contextlib
from typing import Any

import pyipmi
from pyipmi.errors import CompletionCodeError, DecodingError
from pyipmi.interfaces import create_interface
from pyipmi.sdr import SdrCommon, SdrFullSensorRecord

from jobacct.collector.config import Settings
from jobacct.collector.energy.catalog import bmc_password
from jobacct.collector.energy.scope import NODE
from jobacct.collector.energy.sensor_names import SUPPLY, WattSensor, classify, classify_all, node_meters, scope_of
from jobacct.collector.energy.source import BadReadingError, NoSensorError, Sample, checked_watts

_BMC = 0x20
_UNIT_WATTS = 6
_DCMI_MODES = {"dcmi": 1, "dcmi_enhanced": 2}
_DCMI_MEASURING = 0x40
_DCMI = WattSensor(NODE, None, 0)
_MOST_RECORDS = 4096  # a BMC's list can loop
_NOT_PRESENT = 0xCB
_NO_READING = (BadReadingError, CompletionCodeError, DecodingError)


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
        self._flags_dcmi = False  # some BMCs measure, and never set the bit that says so
        self._fitted: set[int] = set()  # the sensors that have had a reading
        try:
            self.memo = memo or self._find_sensors(settings.ipmi_sensors)
        except Exception:
            self.close()
            raise
        self._scope, *items = self.memo
        self._sensors = [item if item in _DCMI_MODES else SdrCommon.from_data(bytes.fromhex(item)) for item in items]

    def _find_sensors(self, wanted: tuple[str, ...]) -> list[str]:
        """Their scope, and then DCMI modes and sensor records in hexadecimal."""
        if wanted:
            records = [] if all(name.lower() in _DCMI_MODES for name in wanted) else self._watt_records()
            chosen = [name.lower() if name.lower() in _DCMI_MODES else _pick(records, name) for name in wanted]
        else:
            records, chosen = self._best_sensors()
        kinds = _kinds(records)
        scope = scope_of([_DCMI if isinstance(it, str) else kinds[records.index(it)] for it in chosen], kinds)
        return [scope or "", *(sensor if isinstance(sensor, str) else bytes(sensor.data).hex() for sensor in chosen)]

    def _best_sensors(self) -> tuple[list[Any], list[Any]]:
        """Those that were looked at, and those to add up."""
        records, has_dcmi = [], self._measures(["dcmi"])
        if not (has_dcmi and self._flags_dcmi):
            with contextlib.suppress(CompletionCodeError):
                records = self._watt_records()
        meters = [[records[index] for index in meter] for meter in node_meters(_kinds(records))]
        working = next(filter(self._measures, meters), ["dcmi"] if has_dcmi else None)
        return records, working or next(iter(meters), records[:1]) or ["dcmi"]  # it may yet begin to measure

    def _measures(self, sensors: list[Any]) -> bool:
        try:
            return bool(checked_watts(self._watts(sensors)))
        except _NO_READING:
            return False

    def _watt_records(self) -> list[Any]:
        records = (record for _, record in zip(range(_MOST_RECORDS), self._bmc.sdr_repository_entries(), strict=False))
        return [
            record
            for record in records
            if isinstance(record, SdrFullSensorRecord) and record.units_2 == _UNIT_WATTS and record.owner_id == _BMC
        ]

    def _dcmi_watts(self, mode: str) -> float:
        reply = self._bmc.get_power_reading(_DCMI_MODES[mode])
        if reply.reading_state & _DCMI_MEASURING:
            self._flags_dcmi = True
        elif self._flags_dcmi:
            raise BadReadingError("the BMC says that DCMI power measurement is inactive")
        return checked_watts(reply.current_power)

    def _sensor_watts(self, record: Any) -> float:
        try:
            reply = self._bmc.send_message_by_name(
                "GetSensorReading", sensor_number=record.number, lun=record.owner_lun
            )
            # Despite the library's name for it, the second bit is set while the sensor is scanned.
            if reply.config.sensor_scanning_disabled and not reply.config.initial_update_in_progress:
                self._fitted.add(record.id)
                return float(record.convert_sensor_raw_to_value(reply.sensor_reading))
        except CompletionCodeError as error:
            if error.cc != _NOT_PRESENT:
                raise
        if classify(_label(record)).scope == SUPPLY and record.id not in self._fitted:
            return 0.0  # an empty bay
        raise BadReadingError(f"the BMC has no reading for {_label(record)!r}")

    def _watts(self, sensors: list[Any]) -> float:
        """One of two supplies may rightly read 0 W, so only the sum has to be plausible."""
        return sum(self._dcmi_watts(it) if isinstance(it, str) else self._sensor_watts(it) for it in sensors)

    def read(self) -> Sample:
        try:
            watts = self._watts(self._sensors)
        except CompletionCodeError as error:
            raise BadReadingError(f"the BMC refused the power reading with code {error.cc:#x}") from error
        detail = "+".join(sensor if isinstance(sensor, str) else _label(sensor) for sensor in self._sensors)
        return Sample(watts=watts, detail=detail, scope=self._scope or None)

    def close(self) -> None:
        """A BMC has few session slots, and frees an abandoned one only after a minute."""
        with contextlib.suppress(Exception):
            self._bmc.close()


def _label(record: Any) -> str:
    return str(record.device_id_string).strip("\0 ")


def _kinds(records: list[Any]) -> list[WattSensor]:
    return classify_all([_label(record) for record in records])


def _pick(records: list[Any], name: str) -> Any:
    for record in records:
        if name.lower() in (_label(record).lower(), str(record.id)):
            return record
    known = ", ".join(f"{_label(record)!r} ({record.id})" for record in records[:8]) or "none"
    raise NoSensorError(f"the BMC has no watt sensor {name!r}", f"correct ipmi_sensors (it has: {known})")
