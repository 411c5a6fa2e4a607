"""The hub's parts, put together and taken apart."""

import asyncio
import contextlib
import os
import resource
from collections.abc import Callable

from jobacct.collector.config import Settings
from jobacct.collector.host import folders
from jobacct.collector.hub.access import Gate
from jobacct.collector.hub.intake import Intake
from jobacct.collector.hub.join import HubJoiner
from jobacct.collector.hub.listener import HubListener
from jobacct.collector.hub.requests import ROUTES
from jobacct.collector.hub.server import HubServer
from jobacct.collector.hub.store import HubStore
from jobacct.collector.hub.upkeep import Upkeep


def run_hub(settings: Settings, address: tuple[str, int], ready: Callable[[str], None]) -> None:
    """Until SIGTERM or SIGINT. `ready` gets a line for the log."""
    os.umask(0o077)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener = HubListener(address)
    gate = Gate(settings, listener.certificate)
    gate.hello()  # without munged nobody could be served
    with contextlib.ExitStack() as stack:
        store = HubStore(settings.hub_dir or os.path.join(folders.state_dir(), "hub"))
        stack.callback(store.close)
        stack.callback((intake := Intake(store)).stop)
        (upkeep := Upkeep(store, settings)).start()
        HubJoiner(store, intake, settings).start()
        news = f"the hub listens on {listener.host} port {listener.port}, and keeps {store.path}"
        asyncio.run(HubServer(listener, store, intake, ROUTES | upkeep.routes, gate).run(lambda: ready(news)))
