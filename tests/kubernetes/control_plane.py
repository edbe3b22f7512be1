"""Kubernetes' own API server and controllers, on an address of this process's network namespace."""

import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from faults.cluster import wait_for

HOST = "10.0.0.1"
NAMESPACE = "streams"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
_CONTROLLERS = "statefulset,daemonset,disruption,serviceaccount,root-ca-cert-publisher"
_ROUTES = {
    "ClusterRole": "/apis/rbac.authorization.k8s.io/v1/clusterroles",
    "ClusterRoleBinding": "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
    "DaemonSet": f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets",
    "StatefulSet": f"/apis/apps/v1/namespaces/{NAMESPACE}/statefulsets",
    "PodDisruptionBudget": f"/apis/policy/v1/namespaces/{NAMESPACE}/poddisruptionbudgets",
}


def run(line: str, *more: str | Path) -> None:
    done = subprocess.run([*line.split(), *more], capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{line}: {done.stderr}"


def route(kind: str) -> str:
    return _ROUTES.get(kind, f"{CORE}/{kind.lower()}s")


def issue_certificate(stem: Path, names: str) -> None:
    """Writes STEM.crt and STEM.key, and first the authority ca.crt beside them if there is none."""
    new, ca = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2", stem.parent / "ca"
    if not ca.with_suffix(".crt").exists():
        run(f"{new} -subj /CN=ca", "-keyout", f"{ca}.key", "-out", f"{ca}.crt")
    extensions = f"-addext basicConstraints=CA:FALSE -addext subjectAltName={names}"
    files = ["-keyout", f"{stem}.key", "-out", f"{stem}.crt", "-CA", f"{ca}.crt", "-CAkey", f"{ca}.key"]
    run(f"{new} -subj /CN={stem.name} {extensions}", *files)


class ApiError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status}: {text}")
        self.status = status


class ControlPlane:
    """Its processes end with the test's PID namespace."""

    def __init__(self, tools: Path, root: Path) -> None:
        self._tools, self._root, self._token = tools, root, secrets.token_hex(16)
        self._processes: list[subprocess.Popen[bytes]] = []
        issue_certificate(root / "api", f"IP:{HOST},DNS:kubernetes.default.svc")
        trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=root / "ca.crt"))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
        (root / "tokens.csv").write_text(f"{self._token},test,test,system:masters\n")
        config = {
            "clusters": [{"name": "test", "cluster": {"server": f"https://{HOST}", "certificate-authority": "ca.crt"}}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
            "current-context": "test",
        }
        (root / "kubeconfig").write_text(json.dumps(config))
        self._start("etcd", "--data-dir=/run/etcd")
        self._start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:2379 --advertise-address={HOST} --bind-address={HOST} --secure-port=443"
            " --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv"
            " --authorization-mode=RBAC --service-cluster-ip-range=10.1.0.0/24 --service-account-issuer=test"
            " --service-account-key-file=api.crt --service-account-signing-key-file=api.key"
            " --disable-admission-plugins=TaintNodesByCondition",
        )
        assert wait_for(self._is_ready), "the API server does not start"
        self._start(
            "kube-controller-manager",
            f"--kubeconfig=kubeconfig --controllers={_CONTROLLERS} --root-ca-file=ca.crt"
            " --leader-elect=false --secure-port=0",
        )
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})

    def _start(self, program: str, flags: str) -> None:
        with (self._root / f"{program}.log").open("w") as log:
            command = [str(self._tools / program), *flags.split()]
            self._processes.append(subprocess.Popen(command, cwd=self._root, env={}, stdout=log, stderr=log))

    def _is_ready(self) -> bool:
        assert all(it.poll() is None for it in self._processes), "etcd or the API server has ended"
        try:
            self._send("GET", "/readyz", None, "text/plain")
        except (OSError, ApiError):
            return False
        return True

    def _send(self, method: str, path: str, body: str | None, kind: str) -> tuple[str, list[str]]:
        """Returns the answer, and any warnings."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        request = urllib.request.Request(
            f"https://{HOST}{path}", body.encode() if body else None, headers, method=method
        )
        try:
            with self._opener.open(request, timeout=60) as answer:
                return answer.read().decode(), answer.headers.get_all("Warning", [])
        except urllib.error.HTTPError as error:
            raise ApiError(error.code, error.read().decode()) from None

    def call(self, method: str, path: str, body: Any = None) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return json.loads(self._send(method, path, None if body is None else json.dumps(body), kind)[0])

    def validate(self, kind: str, document: str) -> list[str]:
        """Fails on an invalid or unknown field, and stores nothing. Returns the warnings."""
        return self._send("POST", f"{route(kind)}?dryRun=All&fieldValidation=Strict", document, "application/yaml")[1]

    def helm(self, *words: str | Path) -> str:
        variables = {"KUBECONFIG": str(self._root / "kubeconfig"), "HOME": str(self._root)}
        done = subprocess.run(
            [self._tools / "helm", *words], env=variables, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, f"helm {words[0]}: {done.stdout}{done.stderr}"
        return done.stdout
