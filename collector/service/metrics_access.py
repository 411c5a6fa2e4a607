"""Who may see jobs in the metrics, and the TLS that guards their token. The files are read anew for each scrape."""

import base64
import hashlib
import hmac
import logging
import os
import re
import ssl
import stat
import threading
from typing import Literal

from jobacct.collector.config import Settings
from jobacct.collector.config.text_file import read_text
from jobacct.collector.core.errors import InputError

View = Literal["node", "jobs"]  # the second includes the first

_SHORTEST_TOKEN = 16  # nothing slows a guesser down

log = logging.getLogger(__name__)


class Access:
    """Raises InputError if the settings or their files cannot be used."""

    def __init__(self, settings: Settings) -> None:
        self.open, self.token_file = settings.metrics_open, settings.metrics_token_file
        cert_file, key_file = settings.metrics_cert_file, settings.metrics_key_file
        if self.open and self.token_file:
            raise InputError("metrics_open shows everybody what metrics_token_file would guard", "drop one of them")
        if bool(cert_file) != bool(key_file):
            raise InputError("TLS needs both metrics_cert_file and metrics_key_file", "they may name the same file")
        if self.token_file:
            _read_tokens(self.token_file)
        self.certificate = Certificate(cert_file, key_file) if cert_file and key_file else None
        self._problem = ""

    def view_for(self, authorization: str | None) -> View | None:
        """What a request with this Authorization header may see. None if its credential is wrong."""
        if self.open:
            return "jobs"
        if authorization is None:
            return "node"
        # Digests, so that the time taken does not depend on a token's length either.
        offered = hashlib.sha256(_token_in(authorization)).digest()
        matches = [hmac.compare_digest(offered, hashlib.sha256(token).digest()) for token in self._tokens()]
        return "jobs" if any(matches) else None

    def _tokens(self) -> list[bytes]:
        """No earlier token is remembered: to empty or remove the file is to revoke it."""
        try:
            tokens, self._problem = _read_tokens(self.token_file) if self.token_file else [], ""
        except InputError as error:
            if self._problem != str(error):
                log.error("no token is accepted for the metrics: %s", error)
            tokens, self._problem = [], str(error)
        return tokens


def _token_in(authorization: str) -> bytes:
    """Prometheus's `authorization` sends it as a bearer token, and its `basic_auth` as the password of any user."""
    scheme, _, value = authorization.strip().partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(value.strip(), validate=True).partition(b":")[2]
        return value.strip().encode("ascii") if scheme.lower() == "bearer" else b""
    except ValueError:
        return b""


def _read_tokens(path: str) -> list[bytes]:
    tokens = []
    for number, line in enumerate(_read("metrics_token_file", path, closed_bits=0o077).split("\n"), 1):
        if (token := line.strip()) and not token.startswith("#"):
            if len(token) < _SHORTEST_TOKEN or not re.fullmatch("[!-~]+", token):  # the line stays out of the message
                cause = f"{path}:{number}: a token is {_SHORTEST_TOKEN} or more ASCII characters without spaces"
                raise InputError(f"metrics_token_file: {cause}", "make one with 'openssl rand -hex 32'")
            tokens.append(token.encode())
    if not tokens:
        raise InputError(f"metrics_token_file: {path} holds no token", "make one with 'openssl rand -hex 32'")
    return tokens


def _read(setting: str, path: str, closed_bits: int = 0) -> str:
    """With `closed_bits`, the file is a secret: it must be ours, and its mode must have none of them."""
    try:
        status = os.stat(path)
    except OSError as error:
        cause = f"{setting}: cannot read {path}: {error.strerror}"
        raise InputError(cause, "fix that, or name another file") from error
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{setting}: {path} is not a plain file", "name one")
    if closed_bits and (status.st_mode & closed_bits or status.st_uid != os.geteuid()):
        raise InputError(
            f"{setting}: {path} is open to users other than root", "run 'chown root' and 'chmod 600' on it"
        )
    try:
        return read_text(path, 1)
    except InputError as error:
        raise InputError(f"{setting}: {error.cause}", error.fix and "it must be plain text, such as PEM") from error


class Certificate:
    """The last pair of files that was whole: a renewal writes them one after the other."""

    def __init__(self, cert_file: str, key_file: str) -> None:
        self._cert_file, self._key_file = cert_file, key_file
        self._lock, self._problem = threading.Lock(), ""
        self._texts = self._read()
        self._context = self._load()

    def context(self) -> ssl.SSLContext:
        with self._lock:
            try:
                if (texts := self._read()) != self._texts:
                    self._texts = texts
                    self._context, self._problem = self._load(), ""
                    log.info("the metrics now use the new certificate in %s", self._cert_file)
            except InputError as error:
                if self._problem != str(error):
                    log.warning("the metrics keep their old certificate: %s", error)
                self._problem = str(error)
            return self._context

    def _read(self) -> tuple[str, str]:
        # A group may read the key, as Debian's ssl-cert does.
        return _read("metrics_cert_file", self._cert_file), _read("metrics_key_file", self._key_file, closed_bits=0o027)

    def _load(self) -> ssl.SSLContext:
        cert, key = f"metrics_cert_file: {self._cert_file}", f"metrics_key_file: {self._key_file}"
        if "CERTIFICATE-----" not in self._texts[0]:
            raise InputError(f"{cert} holds no certificate", "name a PEM file that has BEGIN CERTIFICATE")
        if "PRIVATE KEY-----" not in self._texts[1]:
            raise InputError(f"{key} holds no private key", "name a PEM file that has BEGIN PRIVATE KEY")

        def no_passphrase() -> str:  # or OpenSSL would ask for one on the terminal
            raise InputError(f"{key} is encrypted", "remove its passphrase with 'openssl pkey'")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = max(context.minimum_version, ssl.TLSVersion.TLSv1_2)
        context.options |= ssl.OP_NO_RENEGOTIATION
        try:
            context.load_cert_chain(self._cert_file, self._key_file, no_passphrase)
        except OSError as error:
            reason = getattr(error, "reason", None) or "damaged PEM"
            if "MISMATCH" in reason or reason == "NO_CERTIFICATE_ASSIGNED":  # the latter for a key of another type
                fix = "name the pair that was made together, with the node's own certificate first in its file"
                raise InputError(f"{key} is not the key of the certificate in {self._cert_file}", fix) from error
            cause = f"OpenSSL refuses {self._cert_file} with {self._key_file}: {reason.lower().replace('_', ' ')}"
            raise InputError(cause, "check them with 'openssl x509' and 'openssl pkey', or make a new pair") from error
        return context
