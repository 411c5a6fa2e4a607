"""The bounds of the metrics port, and who sees what there."""

import base64
import contextlib
import logging
import os
import socket
import ssl
import threading
import time
from unittest import mock

import pytest
from prometheus_client.core import GaugeMetricFamily

from jobacct.collector.config import load_settings
from jobacct.collector.core.errors import InputError
from jobacct.collector.service import exporter
from jobacct.collector.service.metrics_access import Access
from tests.support.certificates import TOKEN, make_certificate, openssl, write_secret


@pytest.fixture
def collect():
    return mock.Mock(return_value=[GaugeMetricFamily("answer", "", 42)])


@pytest.fixture
def serve(collect, capfd):
    def start(host="127.0.0.1", **settings):
        access = Access(load_settings({f"metrics_{key}": value for key, value in settings.items()}))
        jobs = mock.Mock(spec=["collect"], collect=lambda: [GaugeMetricFamily("secret", "", 7)])
        collectors = {"node": mock.Mock(spec=["collect"], collect=collect), "jobs": jobs}
        with mock.patch.object(socket, "getfqdn", side_effect=AssertionError):
            port = exporter.Exporter((host, 0), collectors, access).port
        return lambda source="127.0.0.1": socket.create_connection(("127.0.0.1", port), 60, (source, 0))

    yield start
    assert capfd.readouterr().err == ""


@pytest.fixture
def connect(serve):
    return serve()


@pytest.fixture
def token_file(tmp_path):
    return write_secret(tmp_path / "token", f"{TOKEN}\n")


@pytest.fixture
def pair(tmp_path):
    return make_certificate(tmp_path, "node")


def over_tls(connect, cert_file):
    context = ssl.create_default_context(cafile=cert_file)
    return lambda: context.wrap_socket(connect(), server_hostname="127.0.0.1")


def seen(connect, authorization=f"Bearer {TOKEN}"):
    """The name of the page's one metric, or else the status."""
    header = "" if authorization is None else f"Authorization: {authorization}\r\n"
    words = ask(connect, f"GET /metrics HTTP/1.1\r\n{header}\r\n".encode()).decode().split()
    return words[-2] if words[1] == "200" else int(words[1])


def basic(text):
    return f"Basic {base64.b64encode(text.encode()).decode()}"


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


def test_the_thirty_third_client_displaces_the_oldest_silent_one_of_the_busiest_host(connect, monkeypatch):
    monkeypatch.setattr(exporter, "_PATIENCE_S", 3600)
    with contextlib.ExitStack() as stack:
        slow = stack.enter_context(connect("127.0.0.2"))
        oldest, *_ = (stack.enter_context(connect()) for _ in range(31))
        assert seen(connect, None) == "answer"
        assert oldest.recv(1) == b""
        assert seen(lambda: slow, None) == "answer"


def test_a_client_is_turned_away_while_all_the_others_are_being_answered(serve, collect, monkeypatch):
    monkeypatch.setattr(exporter, "_MOST_AT_ONCE", 1)
    began, go_on = threading.Event(), threading.Event()
    collect.side_effect = lambda: began.set() or (go_on.wait(60) and [])
    connect = serve()
    with connect() as first:
        first.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        assert began.wait(60)
        with connect() as extra:
            assert extra.recv(1) == b""
        go_on.set()
        assert first.recv(12)[-3:] == b"200"


def test_a_scrape_that_gets_no_thread_costs_no_later_one(serve, monkeypatch):
    monkeypatch.setattr(exporter, "_MOST_AT_ONCE", 1)
    connect = serve()
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError), connect() as client:
        assert client.recv(1) == b""
    assert seen(connect, None) == "answer"


def test_dripping_does_not_stretch_the_deadline(connect, monkeypatch):
    monkeypatch.setattr(exporter, "_PATIENCE_S", 0.2)
    with connect() as client, pytest.raises(ConnectionError):
        for _ in range(2000):
            client.sendall(b"x")
            time.sleep(0.02)


def test_only_the_token_shows_jobs(serve, token_file):
    connect = serve(token_file=token_file)
    for right in (f"Bearer {TOKEN}", f"bearer  {TOKEN} ", basic(f"prometheus:{TOKEN}"), basic(f":{TOKEN}")):
        assert (seen(connect, right), seen(connect, None)) == ("secret", "answer")
    wrong = ["", "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Bearer {TOKEN.upper()}", "Bearer é", TOKEN]
    wrong += [f"Digest {TOKEN}", f"Basic {TOKEN}", "Basic é", basic(TOKEN), basic(f"{TOKEN}:")]
    assert {seen(connect, header) for header in wrong} == {401}
    assert b"\r\nWWW-Authenticate: Bearer" in ask(connect, b"GET /metrics HTTP/1.1\r\nauthorization: x\r\n\r\n")


def test_without_a_token_file_nobody_sees_jobs_unless_they_are_open(serve):
    headers = (None, "Bearer ", f"Bearer {TOKEN}")
    closed, opened = serve(), serve(open=True)
    assert [seen(closed, header) for header in headers] == ["answer", 401, 401]
    assert [seen(opened, header) for header in headers] == ["secret"] * 3


def test_tokens_are_changed_and_revoked_without_a_restart(serve, token_file, caplog):
    connect, new = serve(token_file=token_file), "n" * 16
    token_file.write_text(f"\ufeff# until May\r\n{TOKEN} \r\n\r\n{new}")
    assert (seen(connect), seen(connect, f"Bearer {new}")) == ("secret", "secret")
    token_file.write_text(new)
    assert (seen(connect), seen(connect, f"Bearer {new}")) == (401, "secret")
    token_file.unlink()
    assert [seen(connect, f"Bearer {new}"), seen(connect), seen(connect, None)] == [401, 401, "answer"]
    assert caplog.text.count("no token is accepted") == 1


def test_a_token_needs_tls_to_leave_the_node(serve, token_file):
    with mock.patch.object(socket, "create_server", side_effect=AssertionError):
        for host in ("0.0.0.0", "::", "192.0.2.1"):
            with pytest.raises(InputError, match="would cross the network unencrypted; set metrics_cert_file"):
                serve(host, token_file=token_file)


def test_tls_serves_both_pages_and_plain_http_gets_neither(serve, token_file, pair):
    connect = serve(token_file=token_file, **pair)
    secure = over_tls(connect, pair["cert_file"])
    assert [seen(secure), seen(secure, None), seen(secure, "Bearer no")] == ["secret", "answer", 401]
    assert seen(connect) == 400
    assert ask(connect).startswith(b"HTTP/1.0 400 Use https")


def test_stalled_handshakes_hold_up_no_scrape(serve, pair, monkeypatch):
    monkeypatch.setattr(exporter, "_PATIENCE_S", 3600)
    connect = serve(**pair)
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(connect()).sendall(b"\x16\x03\x01\x02\x00\x01")
        assert seen(over_tls(connect, pair["cert_file"]), None) == "answer"


def test_a_stalled_handshake_is_given_up(serve, pair, monkeypatch):
    monkeypatch.setattr(exporter, "_PATIENCE_S", 0.2)
    with serve(**pair)() as client, pytest.raises(ConnectionError):
        client.sendall(b"\x16\x03\x01\x10\x00")
        for _ in range(2000):
            client.sendall(b"\x01")
            time.sleep(0.02)


def test_a_renewal_loses_no_scrape_between_its_two_files(serve, pair, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(exporter, "_PATIENCE_S", 3600)
    caplog.set_level(logging.INFO)
    connect, renewed = serve(**pair), make_certificate(tmp_path, "renewed")
    old, new = over_tls(connect, pair["cert_file"]), over_tls(connect, renewed["cert_file"])
    with old() as under_way:
        pair["cert_file"].unlink()
        assert [seen(old, None), seen(old, None)] == ["answer"] * 2
        renewed["cert_file"].rename(pair["cert_file"])
        assert [seen(old, None), seen(old, None)] == ["answer"] * 2
        pair["key_file"].write_bytes(renewed["key_file"].read_bytes())
        assert [seen(new, None), seen(lambda: under_way, None)] == ["answer"] * 2
    assert [record.levelname for record in caplog.records] == ["WARNING", "WARNING", "INFO"]


def test_one_file_may_hold_the_certificate_and_the_key(serve, pair, tmp_path):
    both = write_secret(tmp_path / "both.pem", pair["key_file"].read_text() + pair["cert_file"].read_text())
    both.chmod(0o640)
    assert seen(over_tls(serve(cert_file=both, key_file=both), pair["cert_file"]), None) == "answer"


def rewrite_key(files, *command):
    files["key_file"].write_bytes(openssl(*command))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: f.update(open=True), "metrics_open shows everybody .*; drop one"),
        (lambda f: f.pop("key_file"), "TLS needs both"),
        (lambda f: f.pop("cert_file"), "TLS needs both"),
        (lambda f: f["token_file"].unlink(), "metrics_token_file: cannot read .*/token: No such file"),
        (lambda f: f["token_file"].chmod(0o640), "/token is open to users other than root; run"),
        (lambda f: f["token_file"].write_text("\n# none\n"), "/token holds no token; make one"),
        (lambda f: f["token_file"].write_text(f"{TOKEN}\nhunter2"), "/token:2: a token is 16 or more"),
        (lambda f: f["token_file"].write_text(f"Bearer {TOKEN}"), "/token:1: .* without spaces"),
        (lambda f: f["token_file"].unlink() or os.mkfifo(f["token_file"]), "/token is not a plain file"),
        (lambda f: f["cert_file"].unlink(), "metrics_cert_file: cannot read"),
        (lambda f: f["cert_file"].write_bytes(b"0\x82\1\0"), "metrics_cert_file: .* such as PEM"),
        (lambda f: f["cert_file"].write_text(f["cert_file"].read_text()[:200]), "OpenSSL refuses .*node.crt"),
        (lambda f: f.update(cert_file=f["key_file"]), "node.key holds no certificate"),
        (lambda f: f.update(key_file=f["token_file"]), "/token holds no private key"),
        (lambda f: f["key_file"].chmod(0o644), "node.key is open to users"),
        (lambda f: rewrite_key(f, "ecparam", "-genkey", "-name", "prime256v1"), "node.key is not the key of"),
        (lambda f: rewrite_key(f, "genpkey", "-algorithm", "ed25519"), "node.key is not the key of"),
        (lambda f: rewrite_key(f, "pkey", "-in", f["key_file"], "-aes128", "-passout", "pass:abcd"), "is encrypted"),
    ],
)
def test_files_that_cannot_be_used_are_named(serve, token_file, pair, spoil, message):
    spoil(files := {"token_file": token_file, **pair})
    with pytest.raises(InputError, match=message) as caught:
        serve(**files)
    assert TOKEN not in str(caught.value) and "hunter2" not in str(caught.value)


def test_a_token_file_of_another_user_is_refused(serve, token_file):
    with mock.patch.object(os, "geteuid", return_value=os.geteuid() + 1), pytest.raises(InputError, match="chown"):
        serve(token_file=token_file)
