"""The bounds of the metrics port."""

import contextlib
import socket
import time
from unittest import mock

import pytest
from prometheus_client.core import GaugeMetricFamily

from jobacct.collector.service import exporter


@pytest.fixture
def collect():
    return mock.Mock(return_value=[GaugeMetricFamily("answer", "", 42)])


@pytest.fixture
def connect(collect, capfd):
    with mock.patch.object(socket, "getfqdn", side_effect=AssertionError):
        port = exporter.Exporter(("127.0.0.1", 0), mock.Mock(spec=["collect"], collect=collect)).port
    yield lambda: socket.create_connection(("127.0.0.1", port), 60)
    assert capfd.readouterr().err == ""


def ask(connect, request=b"GET /metrics HTTP/1.1\r\n\r\n"):
    with connect() as client, client.makefile("rb") as reply:
        client.sendall(request)
        return reply.read()


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET /metrics?x=1 HTTP/1.0\r\nHost: a\r\n\r\n", b"200"),
        (b"GET /metricsx HTTP/1.1\r\n\r\n", b"404"),
        (b"POST /metrics HTTP/1.1\r\n\r\n", b"501"),
        (b"\xff\0\r\n\r\n", b"400"),
        (b"GET /metrics HTTP/1.1\r\nLong: ".ljust(8192, b"x"), b"400"),
    ],
    ids=["query", "path", "method", "junk", "long"],
)
def test_statuses(connect, request_bytes, status):
    reply = ask(connect, request_bytes)
    assert (reply.split()[1], reply.endswith(b"\nanswer 42.0\n")) == (status, status == b"200")


def test_a_failure_is_a_500_and_a_page_is_reused(connect, collect, monkeypatch):
    monkeypatch.setattr(exporter, "_FRESH_S", 3600)
    collect.side_effect = [ValueError("broken"), collect.return_value]
    assert [ask(connect).split()[1] for _ in range(3)] == [b"500", b"200", b"200"]
    assert collect.call_count == 2


def test_the_thirty_third_client_is_turned_away(connect, monkeypatch):
    monkeypatch.setattr(exporter, "_PATIENCE_S", 3600)
    with contextlib.ExitStack() as stack:
        *_, last, extra = (stack.enter_context(connect()) for _ in range(33))
        assert extra.recv(1) == b""
        last.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        assert last.recv(12)[-3:] == b"200"


def test_dripping_does_not_stretch_the_deadline(connect, monkeypatch):
    monkeypatch.setattr(exporter, "_PATIENCE_S", 0.2)
    with connect() as client, pytest.raises(ConnectionError):
        for _ in range(2000):
            client.sendall(b"x")
            time.sleep(0.02)
