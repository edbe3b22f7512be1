"""What reading into records costs: validating payloads in each format, and a search beside a steady producer."""

import json
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ..brokers import Server
from ..machine import confined, cpu_seconds, progress
from .plan import STEADY, Result, Rig

_RECORD = {f"n{index}": 1000 * index for index in range(1, 9)} | {f"s{index}": "x" * 12 for index in range(1, 5)}
_TYPES = {name: int if name.startswith("n") else str for name in _RECORD}
_AVRO_FIELDS = [{"name": name, "type": "int" if kind is int else "string"} for name, kind in _TYPES.items()]
_PROTOBUF_FIELDS = "".join(
    f"{'int32' if kind is int else 'string'} {name} = {number};"
    for number, (name, kind) in enumerate(_TYPES.items(), 1)
)
_PROPERTIES = {name: {"type": "integer" if kind is int else "string"} for name, kind in _TYPES.items()}
_SCHEMAS = {
    "avro": json.dumps({"type": "record", "name": "R", "fields": _AVRO_FIELDS}),
    "protobuf": f'syntax = "proto3"; message R {{ {_PROTOBUF_FIELDS} }}',
    "json": json.dumps({"type": "object", "properties": _PROPERTIES, "required": [*_RECORD]}),
}


def measure(rig: Rig) -> Iterator[Result]:
    yield from _payloads(rig)
    yield _search(rig)


def _pipe(rig: Rig, server: Server, line: str, text: str) -> None:
    command = confined(rig.generator_cpus) + rig.command(server, line)
    subprocess.run(command, input=text, text=True, stdout=subprocess.DEVNULL, timeout=300, check=True)


def _count(rig: Rig) -> int:
    return rig.scale.waiting_records // 20


def _produce(rig: Rig, server: Server, topic: str, kind: str, level: str) -> float:
    """Returns the broker's CPU time for each record, in µs."""
    _pipe(rig, server, f"schema register {topic}-value - --type={kind}", _SCHEMAS[kind])
    settings = f"--set=confluent.value.schema.validation=true --set=schema.validation.level={level}"
    rig.run(server, f"topic create {topic} {settings}")
    before = cpu_seconds(server.pid)
    _pipe(rig, server, f"produce {topic} --value-schema", f"{json.dumps(_RECORD)}\n" * _count(rig))
    return (cpu_seconds(server.pid) - before) / _count(rig) * 1e6


def _payloads(rig: Rig) -> Iterator[Result]:
    for kind in _SCHEMAS:
        costs: dict[str, list[float]] = {"id": [], "payload": []}
        for level in [*costs] * rig.scale.rounds:
            with rig.ringlane.emptied() as server:
                costs[level].append(_produce(rig, server, "t", kind, level))
            progress(f"{kind}, validation {level}: {costs[level][-1]:.2f} µs a record")
        yield Result(f"CPU with {kind} payloads validated", "µs/record", costs["payload"], "only ids", costs["id"])


def _search(rig: Rig) -> Result:
    p99s: dict[bool, list[float]] = {False: [], True: []}
    read = 0
    with rig.ringlane.emptied() as server, ThreadPoolExecutor() as pool:
        _produce(rig, server, "searched", "avro", "id")
        for searches in [*p99s] * (rig.scale.rounds * 2 + 1):
            report, cursor = pool.submit(rig.run, server, f"{STEADY} --topic=t --duration={rig.scale.run_s}s"), ""
            while searches and not report.done():
                step = json.loads(server.admin_page(f"/console/search?name=searched&field=n1%3D0&cursor={cursor}"))
                cursor, read = step["cursor"] or "", read + step["read"]
            p99s[searches].append(json.loads(report.result())["produce_latency_us"]["p99"] / 1000)
            progress(f"p99 {p99s[searches][-1]:.2f} ms {'beside a search' if searches else 'quiet'}")
    note = f"{read // len(p99s[True]):,} records were searched in each run"
    return Result("produce p99 beside a search by field", "ms", p99s[True], "quiet", p99s[False], note)
