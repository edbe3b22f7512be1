"""Stands in for the scheduler, the kubelets and DNS of three hosts. It knows only the fields that the chart uses."""

import base64
import os
import re
import ssl
import threading
import time
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from faults.cluster import PATIENCE_S, wait_for

from .container import Container, Sandbox
from .control_plane import CORE, HOST, NAMESPACE, ControlPlane, run

ZONES = {"host-0": "zone-a", "host-1": "zone-b", "host-2": "zone-c"}


def _expand(text: str, variables: dict[str, str]) -> str:
    return re.sub(r"\$\((\w+)\)", lambda found: variables.get(found[1], found[0]), text)


class Kubelet:
    def __init__(self, api: ControlPlane, binary: Path, root: Path) -> None:
        self._api, self._binary, self._root = api, binary, root
        self._pods: dict[str, Future[None]] = {}
        self._threads, self._lock = ThreadPoolExecutor(32), threading.Lock()
        self.brokers: dict[str, Container] = {}
        self._hosts = root / "hosts"
        self._names = {"": f"127.0.0.1 localhost\n{HOST} kubernetes.default.svc\n"}
        self._hosts.write_text(self._names[""])
        run("mount --bind", self._hosts, "/etc/hosts")
        for name, zone in ZONES.items():
            labels = {"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": zone}
            api.call("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}})

    def sync(self) -> list[Any]:
        """Starts the pods that are new, and raises what has gone wrong with any. Returns all."""
        pods: list[Any] = self._api.call("GET", f"{CORE}/pods")["items"]
        for pod in pods:
            if pod["metadata"]["uid"] not in self._pods:
                self._pods[pod["metadata"]["uid"]] = self._threads.submit(self._run, pod, len(self._pods) + 10)
        for outcome in self._pods.values():
            if outcome.done():
                outcome.result()
        return pods

    def _run(self, pod: Any, number: int) -> None:
        """A pod's life. Each has a new address."""
        name, spec, address, network = pod["metadata"]["name"], pod["spec"], f"10.0.0.{number}", f"pod{number}"
        self._schedule(pod)
        run(f"ip netns add {network}")
        run(f"ip link add link{number} master bridge0 up type veth peer name eth0 netns {network}")
        for line in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            run(f"ip -netns {network} {line}")
        self._publish(pod, address)
        sandbox = Sandbox(network, self._binary, self._hosts, self._root / f"{name}.log")
        volumes = {it["name"]: self._volume(pod, it) for it in spec["volumes"]}
        for init in spec.get("initContainers", []):
            assert self._start(pod, init, sandbox, volumes).wait(PATIENCE_S) == 0, sandbox.log.read_text()
        [main] = spec["containers"]
        container, was_ready = self._start(pod, main, sandbox, volumes), False
        if "subdomain" in spec:
            self.brokers[name] = container
        while "deletionTimestamp" not in self._api.call("GET", f"{CORE}/pods/{name}")["metadata"]:
            assert not container.has_ended(), f"{name} has ended: {sandbox.log.read_text()[-1000:]}"
            is_ready = "readinessProbe" not in main or self._probe(main, "readinessProbe", address)
            if is_ready != was_ready:
                assert not is_ready or "livenessProbe" not in main or self._probe(main, "livenessProbe", address)
                status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(is_ready)}]}
                self._api.call("PATCH", f"{CORE}/pods/{name}/status", {"status": status})
            was_ready = is_ready
            time.sleep(0.5)
        container.terminate()
        assert container.wait(spec["terminationGracePeriodSeconds"]) == 0, f"{name} did not stop in good order"
        run(f"ip link delete link{number}")
        self._api.call("DELETE", f"{CORE}/pods/{name}", {"gracePeriodSeconds": 0})

    def _schedule(self, pod: Any) -> None:
        metadata, spec = pod["metadata"], pod["spec"]
        if index := metadata["labels"].get("apps.kubernetes.io/pod-index"):
            spec["nodeName"] = f"host-{index}"
        else:
            [term] = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"].values()
            spec["nodeName"] = term[0]["matchFields"][0]["values"][0]
        binding = {"metadata": {"name": metadata["name"]}, "target": {"name": spec["nodeName"]}}
        self._api.call("POST", f"{CORE}/pods/{metadata['name']}/binding", binding)

    def _publish(self, pod: Any, address: str) -> None:
        """Gives a pod that is not yet ready the names that its Service would."""
        if not (subdomain := pod["spec"].get("subdomain")):
            return
        service = self._api.call("GET", f"{CORE}/services/{subdomain}")["spec"]
        is_selected = service["selector"].items() <= pod["metadata"]["labels"].items()
        if is_selected and service["clusterIP"] == "None" and service.get("publishNotReadyAddresses"):
            domain = f"{subdomain}.{NAMESPACE}.svc.cluster.local"
            # In place, and never shorter, since others read the file meanwhile.
            with self._lock, self._hosts.open("r+") as hosts:
                self._names[pod["metadata"]["name"]] = f"{address} {pod['spec']['hostname']}.{domain} {domain}\n"
                hosts.write("".join(self._names.values()))

    def _secret(self, name: str) -> dict[str, str]:
        data = self._api.call("GET", f"{CORE}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _files(self, pod: Any, source: Any) -> dict[str, str]:
        match source:
            case {"secret": {"secretName": name}}:
                return self._secret(name)
            case {"configMap": {"name": name}}:
                return dict(self._api.call("GET", f"{CORE}/configmaps/{name}")["data"])
            case {"serviceAccountToken": {"path": path}}:
                account = f"{CORE}/serviceaccounts/{pod['spec']['serviceAccountName']}/token"
                return {path: self._api.call("POST", account, {"spec": {}})["status"]["token"]}
            case {"projected": {"sources": sources}}:
                return {name: text for each in sources for name, text in self._files(pod, each).items()}
        assert source.keys() & {"emptyDir", "hostPath", "persistentVolumeClaim"}, source
        return {}

    def _volume(self, pod: Any, volume: Any) -> Path:
        match volume:
            case {"hostPath": {"path": path}}:
                directory = self._root / pod["spec"]["nodeName"] / path.lstrip("/")
            case {"persistentVolumeClaim": {"claimName": claim}}:
                directory = self._root / claim
            case _:
                directory = self._root / pod["metadata"]["uid"] / volume["name"]
        group = pod["spec"]["securityContext"].get("fsGroup", 0)
        directory.mkdir(parents=True, exist_ok=True)
        os.chown(directory, 0, group)
        directory.chmod(0o770)
        for name, text in self._files(pod, volume).items():
            (directory / name).write_text(text)
            os.chown(directory / name, 0, group)
            (directory / name).chmod(volume.get("secret", {}).get("defaultMode", 0o644))
        return Path(directory)

    def _variables(self, pod: Any, container: Any) -> dict[str, str]:
        fields = {"metadata.name": pod["metadata"]["name"], "spec.nodeName": pod["spec"]["nodeName"]}
        fields |= {f"metadata.labels['{key}']": value for key, value in pod["metadata"]["labels"].items()}
        variables: dict[str, str] = {}
        for variable in container["env"]:
            match variable.get("valueFrom"):
                case {"fieldRef": {"fieldPath": path}}:
                    variables[variable["name"]] = fields[path]
                case {"secretKeyRef": {"name": name, "key": key}}:
                    variables[variable["name"]] = self._secret(name)[key]
                case _:
                    variables[variable["name"]] = _expand(variable["value"], variables)
        return variables

    def _start(self, pod: Any, container: Any, sandbox: Sandbox, volumes: dict[str, Path]) -> Container:
        security = pod["spec"]["securityContext"] | container["securityContext"]
        profile = None
        if name := security["seccompProfile"].get("localhostProfile"):
            profile = self._root / pod["spec"]["nodeName"] / "var/lib/kubelet/seccomp" / name
            assert wait_for(profile.exists), "the seccomp profile is not on the host"
        variables = self._variables(pod, container)
        command = [_expand(word, variables) for word in container["command"] + container.get("args", [])]
        mounts = [(volumes[mount["name"]], mount) for mount in container["volumeMounts"]]
        return Container(sandbox, command, variables, mounts, security, profile)

    @staticmethod
    def _probe(container: Any, kind: str, address: str) -> bool:
        get = container[kind]["httpGet"]
        port = next(it["containerPort"] for it in container["ports"] if it["name"] == get["port"])
        # The kubelet verifies no certificate.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        url = f"{get['scheme'].lower()}://{address}:{port}{get['path']}"
        try:
            opener.open(url, timeout=container[kind]["timeoutSeconds"]).close()
        except OSError:
            return False
        return True
