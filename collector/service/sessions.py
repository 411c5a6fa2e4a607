"""The socket on which any launcher, of any user, has a step measured. It shares no thread with Slurm's steps."""

import contextlib
import os
import signal
import socket
import threading
import time

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.host.closer import Closer
from jobacct.collector.host.folders import service_socket
from jobacct.collector.host.sockets import listen_at, peer_of
from jobacct.collector.host.worker import Worker
from jobacct.collector.service import replies
from jobacct.collector.service.session import Hosting, Session
from jobacct.collector.service.unattended import claim, left_paths, take_up
from jobacct.collector.step.running import RunningStep

_BACKLOG = 1024
_PAUSE_S = 0.001


class Sessions:
    def __init__(self, hosting: Hosting) -> None:
        self.hosting = hosting  # of the sessions that open from now on
        self._closer = Closer()
        self._open: set[Session] = set()
        self._taken_up: set[RunningStep] = set()
        self._listener: socket.socket | None = None

    def start(self) -> None:
        """On the main thread."""
        signal.signal(signal.SIGURG, lambda *_: None)
        for left in left_paths():
            threading.Thread(target=self._take_up, args=[left], name="jobacct-session", daemon=True).start()
        self._listener = listen_at(service_socket(), socket.SOCK_SEQPACKET, 0o666, _BACKLOG)
        threading.Thread(target=self._accept, args=[self._listener], name="jobacct-sessions", daemon=True).start()

    def _take_up(self, path: str) -> None:
        hosting = self.hosting
        try:
            if not (orphan := claim(path)):
                return
            with contextlib.ExitStack() as held:
                with hosting.opening:
                    step, finish = take_up(orphan, hosting.settings, hosting.sender, hosting.allowance, held)
                self._taken_up.add(step)
                held.callback(self._taken_up.discard, step)
                finish(hosting.warn)
        except Exception as error:
            hosting.faulted(error)

    def _accept(self, listener: socket.socket) -> None:
        while self._listener:
            try:
                self._admit(listener.accept()[0])
            except Exception as error:
                if self._listener:
                    self.hosting.faulted(error)
                    time.sleep(0.1)  # out of descriptors, the socket would be ready again at once

    def _admit(self, connection: socket.socket) -> None:
        with contextlib.ExitStack() as undo:
            undo.callback(self._drop, connection)
            peer, allowance = peer_of(connection), self.hosting.allowance
            try:
                allowance.admit(peer.uid, may_refuse=True)
                allowance.take(peer.uid, "steps")
            except JobacctError as error:
                connection.setblocking(False)
                with contextlib.suppress(OSError):
                    replies.stream(connection, replies.refusal("limit", str(error)), ())
                return
            undo.callback(allowance.give_back, peer.uid, "steps")
            session = Session(connection, peer, self.hosting)
            threading.Thread(target=self._serve, args=[session, peer.uid], name="jobacct-session", daemon=True).start()
            undo.pop_all()

    def _drop(self, connection: socket.socket) -> None:
        self._closer.close(connection)
        while self._closer.is_behind:
            self._closer.interrupt(signal.SIGURG)
            time.sleep(_PAUSE_S)

    def _serve(self, session: Session, uid: int) -> None:
        self._open.add(session)
        try:
            session.run()
        except Exception as error:
            self.hosting.faulted(error)
        finally:
            self._open.discard(session)
            self.hosting.allowance.give_back(uid, "steps")

    def leave(self, deadline: float) -> None:
        """Before the service exits: a fresh checkpoint of each step, from which the next can go on."""
        self._listener = None
        with contextlib.suppress(OSError):
            os.unlink(service_socket())
        worker = Worker("leaving", self.hosting.faulted)
        for step in (*(session.step for session in self._open.copy()), *self._taken_up.copy()):
            if step and step.latest:
                worker.submit(step.detach)
        worker.wait(max(deadline - time.monotonic(), 0))
