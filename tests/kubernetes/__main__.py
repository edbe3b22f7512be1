"""Run by tests/kubernetes/run, in namespaces of its own."""

import argparse
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from faults.cluster import wait_for
from faults.steady import PARTITIONS, TOPIC, SteadyWriter

from .container import can_raise_limits
from .control_plane import CORE, HOST, NAMESPACE, ApiError, ControlPlane, issue_certificate, route, run
from .kubelet import ZONES, Kubelet

_TOP = Path(__file__).parents[2]
_CHART = _TOP / "tuning/helm"
_RELEASE = "events"
_DOMAIN = f"{_RELEASE}.{NAMESPACE}.svc.cluster.local"
_USER, _PASSWORD = "admin", "a password for tests"
_SECURE = "secrets.tls=tls,secrets.admin=admin"
# The first must meet the `restricted` level of pod security.
_VARIANTS = [
    f"seccomp.install=false,{_SECURE}",
    "replicas=3",
    "replicas=5,raiseMemlock=true,secrets.cluster=own,secrets.tls=tls,storage.className=fast,nodeSelector.disk=nvme",
    "replicas=1,voters=1,rackLabel=,onePodPerHost=false,secrets.admin=admin",
]
_STARTED = time.monotonic()


def _say(text: str) -> None:
    print(f"{time.monotonic() - _STARTED:4.0f} s  {text}")


def _validate(api: ControlPlane) -> None:
    for variant in _VARIANTS:
        api.helm("lint", "--strict", _CHART, "--set", variant, "--kube-version=1.34.0")
        rendered = api.helm("template", _RELEASE, _CHART, "--set", variant, "--kube-version=1.34.0")
        for document in filter(str.strip, re.split(r"(?m)^---$", rendered)):
            warnings = api.validate(re.findall(r"(?m)^kind: (\w+)", document)[0], document)
            assert not [it for it in warnings if variant == _VARIANTS[0] or "PodSecurity" not in it], warnings
    _say(f"{len(_VARIANTS)} sets of values lint, and render to what the API server accepts")


class Release:
    def __init__(self, api: ControlPlane, binary: Path, root: Path) -> None:
        self._api, self._binary, self._root = api, binary, root
        self._kubelet = Kubelet(api, binary, root)

    def _ringlane(self, line: str) -> Any:
        variables = {"RINGLANE_USER": _USER, "RINGLANE_PASSWORD": _PASSWORD, "RINGLANE_TLS_CA": f"{self._root}/ca.crt"}
        command = [str(self._binary), *line.split(), "--json", f"--bootstrap={_DOMAIN}:9092"]
        return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)

    def _brokers(self) -> list[Any]:
        return [pod for pod in self._kubelet.sync() if "subdomain" in pod["spec"]]

    def _wait_for_three(self, is_wanted: Callable[[Any], bool]) -> None:
        def is_ready(pod: Any) -> bool:
            return any((it["type"], it["status"]) == ("Ready", "True") for it in pod["status"].get("conditions", []))

        assert wait_for(lambda: sum(is_ready(pod) and is_wanted(pod) for pod in self._brokers()) == 3)
        assert [it.rights() for it in self._kubelet.brokers.values()] == [(10001, 0, True)] * 3

    def install(self) -> None:
        issue_certificate(self._root / "tls", f"DNS:{_DOMAIN},DNS:*.{_DOMAIN}")
        files = {name: (self._root / name).read_text() for name in ("tls.crt", "tls.key", "ca.crt")}
        for name, data in {"tls": files, "admin": {"username": _USER, "password": _PASSWORD}}.items():
            self._api.call("POST", route("Secret"), {"metadata": {"name": name}, "stringData": data})
        values = self._root / "values.json"
        values.write_text(json.dumps({"settings": {"shards": 1, "memory": "128MiB", "log.retention.ms": 604800000}}))
        self._api.helm("install", _RELEASE, _CHART, "--set", _SECURE, "--values", values)
        self._wait_for_three(lambda _: True)
        described = self._ringlane("cluster describe")
        assert described["voters"] == [0, 1, 2], described
        assert [it["rack"] for it in described["brokers"]] == list(ZONES.values()), described
        _say("three pods have founded a cluster, with TLS, a login and a rack for each zone")

    def start_writing(self) -> SteadyWriter:
        self._ringlane(f"topic create {TOPIC} --partitions={PARTITIONS}")
        login = {"sasl.mechanism": "SCRAM-SHA-256", "sasl.username": _USER, "sasl.password": _PASSWORD}
        tls = {"security.protocol": "SASL_SSL", "ssl.ca.location": f"{self._root}/ca.crt"}
        writer = SteadyWriter({"bootstrap.servers": f"{_DOMAIN}:9092"} | login | tls)
        writer.wait_for_progress()
        return writer

    def _evict(self, index: int) -> bool:
        name = f"{_RELEASE}-{index}"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        try:
            self._api.call("POST", f"{CORE}/pods/{name}/eviction", eviction)
        except ApiError as error:
            if error.status != 429:
                raise
            return False
        return True

    def evict(self) -> None:
        evicted = self._brokers()[0]["metadata"]["uid"]
        assert wait_for(lambda: self._evict(0))
        assert not self._evict(1), "the budget let two pods go at once"
        self._wait_for_three(lambda pod: pod["metadata"]["uid"] != evicted)
        _say("the disruption budget let one pod go, and not a second")

    def update(self) -> None:
        before = {pod["metadata"]["uid"] for pod in self._brokers()}
        self._api.helm("upgrade", _RELEASE, _CHART, "--reuse-values", "--set", "raiseMemlock=true")
        self._wait_for_three(lambda pod: pod["metadata"]["uid"] not in before)
        limit = "hard" if can_raise_limits() else "soft"
        _say(f"a rolling update has replaced every pod, each from a {limit} limit of 64 KiB on locked memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--tools", type=Path, required=True)
    arguments = parser.parse_args()
    assert os.getpid() == 1, __doc__
    root = _TOP / "target/kubernetes"
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    logging.basicConfig(filename=root / "clients.log", level=logging.DEBUG, format="%(asctime)s %(message)s")
    run("mount -t tmpfs none /run")
    for line in ("link set lo up", "link add bridge0 up type bridge", f"address add {HOST}/24 dev bridge0"):
        run(f"ip {line}")
    # A bridge would otherwise take a new hardware address as pods come and go.
    run("ip link set bridge0 address 02:00:00:00:00:01")

    api = ControlPlane(arguments.tools, root)
    _validate(api)
    release = Release(api, arguments.binary, root)
    release.install()
    writer = release.start_writing()
    release.evict()
    release.update()
    _say(writer.finish())


# The pods' threads never end. Leaving ends the PID namespace, and every process in it.
try:
    main()
except Exception:
    traceback.print_exc()
    print("The logs are in target/kubernetes", file=sys.stderr)
    os._exit(1)
os._exit(0)
