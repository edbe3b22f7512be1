"""What the schema registry costs: look-ups among many schemas, and `small` with validation."""

import json
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from ..brokers import Server
from ..machine import LOOPBACK, ComparisonError, free_ports, peak_memory_bytes, progress
from .plan import QUICK, SMALL, Result, Rig

_MEMORY_MIB = 1024
_LOOKUPS = 5000
# Any 195 bytes decode by these, so the load generator's values do.
_FIELDS = [{"name": f"f{index}", "type": "double"} for index in range(24)]
_FIELDS_OF_SMALL = [*_FIELDS, {"name": "rest", "type": {"type": "fixed", "name": "Rest", "size": 3}}]


@contextmanager
def _serving(rig: Rig, directory: Path) -> Iterator[tuple[Server, int]]:
    (port,) = free_ports(1)
    flags = (f"--registry-listen={LOOPBACK}:{port}",)
    with rig.ringlane.serving(directory, flags=flags, memory_mib=_MEMORY_MIB) as server:
        yield server, port


def _ask(port: int, path: str, body: object = None) -> Any:
    with closing(HTTPConnection(LOOPBACK, port, timeout=60)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        answer = json.load(response)
    if response.status != HTTPStatus.OK:
        raise ComparisonError(f"{path} answered {answer}")
    return answer


def _register(port: int, subject: str, name: str, fields: object) -> int:
    schema = json.dumps({"type": "record", "name": name, "fields": fields})
    return int(_ask(port, f"/subjects/{subject}/versions", {"schema": schema})["id"])


def _disk_bytes_read(pid: int) -> int:
    return int(Path(f"/proc/{pid}/io").read_text().partition("read_bytes:")[2].split()[0])


def measure(rig: Rig) -> Iterator[Result]:
    yield from _small(rig)
    yield from _lookups(rig)


def _lookups(rig: Rig) -> Iterator[Result]:
    count = 100 if rig.scale is QUICK else 100_000
    with rig.ringlane.directory() as directory:
        with _serving(rig, directory) as (server, port), ThreadPoolExecutor(2) as pool:
            began = time.monotonic()
            ids = list(pool.map(lambda it: _register(port, f"s{it}", f"R{it}", _FIELDS[:8]), range(count)))
            note = f"{count / (time.monotonic() - began):,.0f} were registered a second"
            peak_mib = peak_memory_bytes(server.pid) / 2**20
        yield Result(f"peak memory with {count:,} schemas", "MiB", [peak_mib], "--memory", [_MEMORY_MIB], note)
        # After a restart, so that nothing of the topic is in the cache by chance.
        with _serving(rig, directory) as (server, port):
            _ask(port, f"/schemas/ids/{max(ids)}")
            read = _disk_bytes_read(server.pid)
            among_all = [_lookup_us(port, random.choices(ids, k=_LOOKUPS // 5)) for _ in range(5)]
            of_one = [_lookup_us(port, ids[:1] * (_LOOKUPS // 5)) for _ in range(5)]
            note = f"{2 * _LOOKUPS:,} look-ups read {_disk_bytes_read(server.pid) - read:,} bytes from the disk"
    yield Result(f"a look-up by id among {count:,}, over HTTP", "µs", among_all, "always the same id", of_one, note)


def _lookup_us(port: int, ids: list[int]) -> float:
    began = time.monotonic()
    for each in ids:
        _ask(port, f"/schemas/ids/{each}")
    return (time.monotonic() - began) / len(ids) * 1e6


def _small(rig: Rig) -> Iterator[Result]:
    rates: dict[str, list[float]] = {"off": [], "id": [], "payload": []}
    line = f"{SMALL} --topic=t --warmup=1s --duration={rig.scale.commit_s}s"
    for level in [*rates] * (rig.scale.rounds * 2 + 1):
        with rig.ringlane.directory() as directory, _serving(rig, directory) as (server, port):
            schema_id = _register(port, "t-value", "Small", _FIELDS_OF_SMALL)
            settings = f" --set=confluent.value.schema.validation=true --set=schema.validation.level={level}"
            rig.run(server, "topic create t --partitions=16" + ("" if level == "off" else settings))
            report = rig.run(server, f"{line} --schema-id={schema_id}")
        rates[level].append(json.loads(report)["records_per_s"])
        progress(f"small, validation {level}: {rates[level][-1]:,.0f} records/s")
    for level in ("id", "payload"):
        yield Result(f"small with validation at the level {level}", "records/s", rates[level], "without", rates["off"])
