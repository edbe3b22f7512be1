"""What OAuth, groups and the audit log cost: a storm of logins beside a steady producer, and `small`."""

import base64
import json
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from ..brokers import Server, self_signed
from ..machine import LOOPBACK, free_ports, output_of, progress
from .groups import LOAD
from .plan import SMALL, STEADY, Result, Rig

_LOGINS = 1000
_GROUPS = [f"team-{index}" for index in range(50)]
_TOPIC = "guarded"
_ELSEWHERE = " at another broker"


@dataclass(frozen=True)
class _Secured:
    """A broker whose ACLs let one of the token's groups in, by way of two SASL listeners."""

    plaintext: Server
    tls_address: str
    token: Path
    identity: Path


def _base64(content: bytes) -> str:
    return base64.urlsafe_b64encode(content).decode().rstrip("=")


def _write_token_and_keys(key: Path, token: Path, keys: Path) -> None:
    def openssl(line: str, text: str = "") -> bytes:
        return subprocess.check_output(["openssl", *line.split(), key], input=text.encode())

    modulus = bytes.fromhex(openssl("rsa -noout -modulus -in").decode().partition("=")[2])
    keys.write_text(json.dumps({"keys": [{"kty": "RSA", "kid": "1", "n": _base64(modulus), "e": "AQAB"}]}))
    claims = {"iss": "bench", "aud": "bench", "sub": "bench", "exp": int(time.time()) + 3600, "groups": _GROUPS}
    signed = ".".join(_base64(json.dumps(part).encode()) for part in ({"alg": "RS256", "kid": "1"}, claims))
    token.write_text(f"{signed}.{_base64(openssl('dgst -sha256 -sign', signed))}")


@contextmanager
def _secured(rig: Rig) -> Iterator[_Secured]:
    with self_signed(rig.parent, LOOPBACK) as identity, rig.ringlane.directory() as directory:
        token, keys = identity.with_name("token"), identity.with_name("keys.json")
        _write_token_and_keys(identity, token, keys)
        plaintext, tls = (f"{LOOPBACK}:{port}" for port in free_ports(2))
        oauth = (f"jwks.endpoint.url={keys.as_uri()}", "expected.issuer=bench", "expected.audience=bench")
        settings = [f"sasl.oauthbearer.{each}" for each in (*oauth, "groups.claim.name=groups")]
        settings += ["sasl.enabled.mechanisms=OAUTHBEARER", "audit.log.enable=true"]
        settings += ["authorizer.enable=true", "super.users=User:ANONYMOUS"]
        flags = (f"--listen=sasl_plaintext://{plaintext}", f"--listen=sasl_ssl://{tls}")
        flags_of_tls = (f"--tls-cert={identity}", f"--tls-key={identity}")
        with rig.ringlane.serving(directory, *settings, flags=flags + flags_of_tls) as server:
            rig.run(server, f"acl allow --principal=Group:{_GROUPS[-1]} --operation=all --topic={_TOPIC}")
            yield _Secured(replace(server, address=plaintext), tls, token, identity)


def measure(rig: Rig) -> Iterator[Result]:
    yield from _storms(rig)
    yield _small(rig)


def _storms(rig: Rig) -> Iterator[Result]:
    """The storm's clients take CPU time too. To show how much that matters, they also storm a second, idle broker."""
    with _secured(rig) as broker, _secured(rig) as other, ThreadPoolExecutor() as pool:
        subprocess.run(["chrt", "--all-tasks", "--idle", "--pid", "0", str(other.plaintext.pid)], check=True)
        storms: dict[str, list[str]] = {"quiet": []}
        for place, it in (("", broker), (_ELSEWHERE, other)):
            storms["without TLS" + place] = [f"-token={it.token}", f"-bootstrap={it.plaintext.address}"]
            storms["over TLS" + place] = [f"-token={it.token}", f"-bootstrap={it.tls_address}", f"-ca={it.identity}"]
        p99s: dict[str, list[float]] = {name: [] for name in storms}
        lengths: dict[str, list[float]] = {name: [] for name in storms}
        steady = f"{STEADY} --topic={_TOPIC} --duration={rig.scale.run_s}s --oauth-token-file={broker.token}"
        logins = ["chrt", "--idle", "0", str(LOAD), f"-clients={_LOGINS}", "-duration=1s"]
        for name in [*storms] * (rig.scale.rounds * 2 + 1):
            report = pool.submit(rig.run, broker.plaintext, steady)
            if storms[name]:
                storm = output_of([*logins, *storms[name], "logins"], rig.generator_cpus)
                lengths[name].append(json.loads(storm)["figure"])
            p99s[name].append(json.loads(report.result())["produce_latency_us"]["p99"] / 1000)
            progress(f"logins, {name}: p99 {p99s[name][-1]:.2f} ms")
    for name in ("without TLS", "over TLS"):
        title, note = f"produce p99 beside {_LOGINS:,} logins {name}", f"they took {median(lengths[name]):.2f} s"
        yield Result(title, "ms", p99s[name], "quiet", p99s["quiet"], note)
        yield Result(title, "ms", p99s[name], "the same" + _ELSEWHERE, p99s[name + _ELSEWHERE])


def _small(rig: Rig) -> Result:
    line = f"{SMALL} --topic={_TOPIC} --warmup=1s --duration={rig.scale.commit_s}s"
    plain, secured = [], []
    for _ in range(rig.scale.rounds * 2 + 1):
        with rig.ringlane.emptied() as server:
            plain.append(json.loads(rig.run(server, line))["records_per_s"])
        with _secured(rig) as broker:
            report = rig.run(broker.plaintext, f"{line} --oauth-token-file={broker.token}")
            secured.append(json.loads(report)["records_per_s"])
        progress(f"small: {secured[-1]:,.0f} records/s with OAuth, {plain[-1]:,.0f} without")
    return Result("small with OAuth, groups and the audit log", "records/s", secured, "without them", plain)
