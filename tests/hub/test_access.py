"""Who the hub serves, and with what."""

import contextlib
import http.client
import json
import os
import socket
import ssl
import subprocess
from pathlib import Path

import pytest

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.history import hub_protocol as protocol
from jobacct.collector.history import journal
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.history.hub_protocol import Parcel
from jobacct.collector.host import munge
from jobacct.collector.hub import access, listener, lookup
from jobacct.collector.usage.scope import ReaderScope
from tests.support.history import allocation, jobacct, listed, slurm_step, step
from tests.support.hub import keep, munged
from tests.support.unprivileged import NOBODY, python_as_nobody

T = 1_750_000_000
DETAILS = {"series": [], "folds": [], "rows": [[1]]}
_ASK = """
import json, sys
from jobacct.collector.core.errors import JobacctError
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
address, questions = json.loads(sys.argv[1])
for name, question in questions:
    try:
        print(json.dumps(HubClient(HubAddress(*address)).ask(name, question)))
    except JobacctError as error:
        print(json.dumps(str(error)))
"""


def nobody_asks(hub, *questions):
    said = subprocess.check_output([*python_as_nobody(), "-c", _ASK, json.dumps([hub.address, questions])], timeout=60)
    return list(map(json.loads, said.splitlines()))


def by_every_lookup(record):
    details = {"uid": record.uid, "name": journal.step_name(record), "unverified": False}
    return (
        ("index", {"jobs": [record.job]}),
        ("rows", {"jobs": [[record.uid, record.job]]}),
        ("details", {"records": [details]}),
    )


def is_shown(answers):
    index, rows, details = answers
    assert bool(index["jobs"]) == bool(rows["rows"]) == any(details["details"])
    return bool(index["jobs"])


def test_a_user_sees_their_own_jobs_and_staff_those_that_the_site_names(hub):
    own, physics = step("1", uid=NOBODY.pw_uid), step("2", uid=1000, account="physics")
    records = own, physics, step("3", uid=1000, account="biology"), step("4", uid=0)
    hub.send(*(Parcel.of(record, DETAILS) for record in records))

    def seen():
        answers = nobody_asks(hub, *(question for record in records for question in by_every_lookup(record)))
        return [record.job for at, record in enumerate(records) if is_shown(answers[3 * at : 3 * at + 3])]

    assert seen() == ["1"]
    refusals = nobody_asks(
        hub,
        ("records", protocol.submission([Parcel.of(own)])),
        *((name, {"uids": [1000]}) for name in ("index", "usage")),
        *((name, {"uid": 1000}) for name in ("status", "backup", "restore", "forget", "expire")),
    )
    assert all("only root" in refusal for refusal in refusals), refusals
    hub.start(hub_staff=["root", f"{NOBODY.pw_gid}:Physics"])
    assert seen() == ["1", "2"]
    hub.start(hub_staff=[str(NOBODY.pw_gid)])
    assert seen() == ["1", "2", "3", "4"]


def test_an_accounts_staff_see_only_its_runs_of_a_reused_id(store):
    steps = [slurm_step("7", start=start + 1, uid=1000) for start in (T, T + 10**7)]
    for one, account in zip(steps, ("physics", "biology"), strict=True):
        whole = allocation("7", listed("0"), start=one.start_unix_s - 1, uid=1000, account=account)
        keep(store, Parcel.of(one, DETAILS), whole)
    scope = ReaderScope(1001, accounts=frozenset(["physics"]))
    rows = lookup.rows(store, scope, {"jobs": [[1000, "7"]]})["rows"]
    assert sorted(journal.start_in(name) for _, name, _ in rows) == [T, T + 1]
    assert [any(lookup.details(store, scope, by_every_lookup(one)[2][1])["details"]) for one in steps] == [True, False]


@contextlib.contextmanager
def connection_to(hub):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", hub.port, context=context, timeout=30)) as link:
        link.connect()
        yield link


def post(hub, name, body=b"{}", credential=None, **headers):
    with connection_to(hub) as link:
        proof = protocol.peer_proof(link.sock.getpeercert(binary_form=True))
        credential = munge.encode(proof, hub.munge_socket) if credential is None else credential
        link.request("POST", f"/v1/{name}", body, {"Authorization": f"MUNGE {credential}"} | headers)
        response = link.getresponse()
        return response.status, response.read().decode(), credential


def test_credentials_and_requests_that_are_not_sound_are_refused(hub):
    status, _, used = post(hub, "index")
    with connection_to(hub) as link, munged() as other_cluster:
        foreign = munge.encode(protocol.peer_proof(link.sock.getpeercert(binary_form=True)), other_cluster)
        link.request("GET", "/v1/hello")
        hello = link.getresponse().read().decode()
    assert status == 200
    for credential in "", "junk", used, foreign, hello, munge.encode(b"for Slurm", hub.munge_socket):
        assert post(hub, "index", credential=credential)[0] == 401
    assert post(hub, "sql", b'"SELECT 1"')[0] == 404
    assert post(hub, "index", None, **{"Content-Length": str(protocol.LARGEST_QUESTION + 1)})[0] == 413
    assert post(hub, "records", None, **{"Content-Length": str(protocol.LARGEST_SUBMISSION + 1)})[0] == 413
    odd = b"[" * 100_000, b"\xff", b"7", b'{"jobs": 1, "records": [1], "uid": "x"}'
    for name, body in ((name, body) for name in ("index", "rows", "details", "records", "forget") for body in odd):
        assert post(hub, name, body)[0] == 400, (name, body[:20])
    quoted = {"jobs": ["1') OR ('1"], "families": ["'"], "states": ["'\udcff"], "words": [["'; DROP TABLE jobs"]]}
    hub.send(step("1"))
    assert hub.ask("index", quoted)["jobs"] == [] and len(hub.ask("index")["jobs"]) == 1
    with hub.client() as client:
        assert client.submit([Parcel(b"junk", None), Parcel.of(step("2"))]) == {0: "it is damaged"}
        with pytest.raises(InputError, match="1,000 records"):
            client.submit([Parcel(b"junk", None)] * 1001)
    assert len(hub.ask("index")["jobs"]) == 2
    with munged() as other_cluster, pytest.raises(UnavailableError, match="cannot be trusted"):
        HubClient(hub.address._replace(munge_socket=other_cluster)).ask("index", {})


_STAND_IN = """
import http.server, ssl, sys
from jobacct.collector.history.hub_protocol import hub_proof
from jobacct.collector.host import munge
pem, socket, greeting = sys.argv[1:]
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        certificate = open(pem).read().partition("-----END CERTIFICATE-----")
        own = munge.encode(hub_proof(ssl.PEM_cert_to_DER_cert("".join(certificate[:2]))), socket)
        self.reply(greeting or own)
    def do_POST(self):
        self.reply('{"refused": []}')
    def reply(self, text):
        self.wfile.write(f"HTTP/1.1 200 OK\\r\\nContent-Length: {len(text)}\\r\\n\\r\\n{text}".encode())
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
"""


def test_a_node_gives_its_records_to_no_other_program_on_the_port(hub, state_dir):
    pem, key = state_dir / "pem", state_dir / "key"
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=x", "-out"]
    subprocess.run([*make, pem, "-keyout", key], check=True, capture_output=True)
    pem.write_text(pem.read_text() + key.read_text())
    pem.chmod(0o644)
    with connection_to(hub) as link:
        link.request("GET", "/v1/hello")
        relayed = link.getresponse().read().decode()
    for greeting, cause in ("", f"is run by uid {NOBODY.pw_uid}"), (relayed, "is not the hub itself"):
        command = [*python_as_nobody(), "-c", _STAND_IN, pem, hub.munge_socket, greeting]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as other:
            try:
                address = hub.address._replace(port=int(other.stdout.readline()))
                with pytest.raises(UnavailableError, match=cause):
                    HubClient(address).submit([Parcel.of(step())])
                if not greeting:
                    assert HubClient(address._replace(user="nobody")).submit([Parcel.of(step())]) == {}
            finally:
                other.kill()


def test_idle_connections_shut_nobody_out(hub):
    with contextlib.ExitStack() as stack, hub.client() as client:
        client.ask("index", {})
        for _ in range(listener.MOST_CONNECTIONS + 5):
            stack.enter_context(socket.create_connection(("127.0.0.1", hub.port)))
        assert hub.ask("index")["jobs"] == client.ask("index", {})["jobs"] == []
        assert len(os.listdir(f"/proc/{hub.process.pid}/fd")) < listener.MOST_CONNECTIONS + 30


def test_a_user_has_a_share_of_the_requests(monkeypatch):
    monkeypatch.setattr(access.time, "monotonic", lambda: 0)
    turns = access.Turns()
    with turns.taken(1000), turns.taken(1000), turns.taken(1001), pytest.raises(access.TooBusyError, match="at once"):
        turns.taken(1000).__enter__()
    served = 0
    with pytest.raises(access.TooBusyError, match="a second"):
        while served < 1000:
            with turns.taken(0), turns.taken(1002):
                served += 1
    assert served == pytest.approx(access.REQUESTS_IN_A_BURST, abs=1)


def test_a_hub_that_cannot_start_says_why(hub, tmp_path):
    def refusal(*flags):
        done = subprocess.run([*hub.process.args, *map(str, flags)], capture_output=True, text=True, timeout=60)
        assert done.returncode == 125 and done.stderr.count("\n") == 1, done.stderr
        return done.stderr

    assert "another hub is using" in refusal()
    assert "Address already in use" in refusal("--listen", hub.address)
    assert "munged does not answer" in refusal("--munge-socket", tmp_path / "none")
    assert "no group 'no-such-group'" in refusal("--hub-staff", "no-such-group")
    Path(os.environ["JOBACCT_CONFIG"]).write_text("")
    assert "no address to listen on" in jobacct("hub").err and "no hub is named" in jobacct("hub", "--status").err
