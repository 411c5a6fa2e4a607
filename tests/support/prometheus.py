"""A real Prometheus that scrapes one port on loopback."""

import json
import os
import subprocess
import urllib.error
import urllib.parse
from contextlib import contextmanager

import psutil

from tests.support.service import fetch
from tests.support.steps import wait_until


@contextmanager
def prometheus(folder, port, **scrapes):
    """`scrapes` has the options of each scrape job, by its name."""
    where = {"static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    targets = [{"job_name": name, **where, **options} for name, options in (scrapes or {"jobacct": {}}).items()]
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": targets}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    direct = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    command = ["prometheus", *flags, "--web.listen-address=127.0.0.1:0"]
    with psutil.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=direct) as server:
        try:
            (listening,) = wait_until(lambda: [c.laddr for c in server.net_connections() if c.status == "LISTEN"])

            def query(expression):
                url = f"http://127.0.0.1:{listening.port}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
                try:
                    return [float(row["value"][1]) for row in json.loads(fetch(url))["data"]["result"]]
                except urllib.error.HTTPError as error:
                    assert error.code == 503, error.read()  # still starting
                    return []

            yield query
        finally:
            server.kill()
