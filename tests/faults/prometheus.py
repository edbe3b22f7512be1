"""A real Prometheus that scrapes the nodes, and evaluates the shipped alerts as they are."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .cluster import HTTP, Cluster

# This process has a network namespace of its own, so the port is free.
_ADDRESS = "127.0.0.1:9090"
_RULES = Path(__file__).parents[2] / "tuning/alerts.yaml"


class Alert(NamedTuple):
    name: str
    # None for an alert about the whole cluster.
    node: int | None
    is_critical: bool
    is_firing: bool


class Prometheus:
    def __init__(self, cluster: Cluster) -> None:
        assert cluster.isolated
        self._nodes = {node.admin_address: node.number for node in cluster.nodes}
        settings = {
            "global": {"scrape_interval": "3s", "evaluation_interval": "1s"},
            "rule_files": [str(_RULES)],
            "scrape_configs": [{"job_name": "ringlane", "static_configs": [{"targets": list(self._nodes)}]}],
        }
        (file := cluster.root / "prometheus.yaml").write_text(json.dumps(settings))
        flags = [
            f"--config.file={file}",
            f"--storage.tsdb.path={cluster.root}/tsdb",
            f"--web.listen-address={_ADDRESS}",
        ]
        with (cluster.root / "prometheus.log").open("w") as log:
            self._process = subprocess.Popen(["setpriv", "--pdeathsig=KILL", "prometheus", *flags], stderr=log)

    def _get(self, route: str) -> dict:
        with HTTP.open(f"http://{_ADDRESS}/api/v1/{route}", timeout=30) as page:
            return json.load(page)["data"]

    def is_watching(self) -> bool:
        """Whether it scrapes every node, and has evaluated every rule without an error."""
        with suppress(OSError):
            targets = [it["health"] for it in self._get("targets")["activeTargets"]]
            rules = {rule["health"] for group in self._get("rules")["groups"] for rule in group["rules"]}
            return targets == ["up"] * len(self._nodes) and rules == {"ok"}
        return False

    def alerts(self) -> list[Alert]:
        """Those whose condition holds. One fires once that has held for its `for`."""
        return [
            Alert(
                it["labels"]["alertname"].removeprefix("Ringlane"),
                self._nodes.get(it["labels"].get("instance")),
                it["labels"]["severity"] == "critical",
                it["state"] == "firing",
            )
            for it in self._get("alerts")["alerts"]
        ]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
