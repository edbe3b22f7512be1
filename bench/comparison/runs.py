"""One run: the load generator against one emptied broker, and what both spent on it."""

import json
import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import machine
from .brokers import MEMORY_MIB, TOPIC, Broker, Server
from .machine import ComparisonError
from .workloads import GB, Measure, Workload

# Sent before the measured records, as a share of them: it opens segments and fills caches and journals.
_LEAD_IN = 0.2
# What producers add while a backlog is drained.
_BACKLOG_RATE = 20_000


@dataclass(frozen=True)
class Sample:
    figure: float
    records_per_s: float
    seconds: float
    written_bytes: int
    cpu_s_per_gb: float
    peak_memory_bytes: int
    generator_cpu_s_per_gb: float
    generator_cores: float
    end_to_end_latency_us: dict[str, int]


@dataclass(frozen=True)
class Generator:
    binary: Path
    cpus: list[int]
    topic_settings: tuple[str, ...] = ()

    def closed_loop(self, broker: Broker, workload: Workload, wanted_records: float) -> Sample:
        """As fast as the broker goes. Bounded by a count, since a duration would not bound the disk."""
        records = int(min(wanted_records, workload.most_records / (1 + _LEAD_IN)))
        with self._prepared(broker, workload) as server:
            self._drive(server, workload, [f"--records={int(records * _LEAD_IN)}", "--warmup=0s"])
            return self._drive(server, workload, [f"--records={records}", "--warmup=0s"])

    def open_loop(self, broker: Broker, workload: Workload, rate: int, wanted_s: float) -> Sample:
        milliseconds = int(1000 * min(wanted_s, workload.most_records / rate / (1 + _LEAD_IN)))
        # Within one start of the generator, so that making connections is not in the percentiles.
        lead_in_ms = int(milliseconds * _LEAD_IN)
        flags = [f"--rate={rate}", f"--duration={milliseconds}ms", f"--warmup={lead_in_ms}ms"]
        with self._prepared(broker, workload) as server:
            return self._drive(server, workload, flags, uncounted_records=rate * lead_in_ms // 1000)

    def drain(self, broker: Broker, workload: Workload, backlog_bytes: int) -> Sample:
        records = backlog_bytes // workload.record_bytes
        with self._prepared(broker, workload) as server:
            fill = replace(workload, consumers=0).flags()
            self._run(server, ["bench", f"--topic={TOPIC}", *fill, f"--records={records}"])
            # Another topic's records take the place of the last in Ringlane's cache, which is a fifth of its memory.
            self._run(server, ["bench", *fill, f"--records={MEMORY_MIB * 2**20 // 3 // workload.record_bytes}"])
            machine.drop_from_page_cache(server.directory)
            flags = ["--drain", f"--rate={_BACKLOG_RATE}", "--duration=60s"]
            return self._drive(server, workload, flags, backlog_records=records)

    @contextmanager
    def _prepared(self, broker: Broker, workload: Workload) -> Iterator[Server]:
        with broker.emptied() as server:
            settings = [f"--set={setting}" for setting in self.topic_settings]
            self._run(server, ["topic", "create", TOPIC, f"--partitions={workload.partitions}", *settings])
            yield server

    def _run(self, server: Server, words: list[str]) -> None:
        machine.output_of([str(self.binary), *words, f"--bootstrap={server.address}"], self.cpus)

    def _drive(
        self, server: Server, workload: Workload, flags: list[str], uncounted_records: int = 0, backlog_records: int = 0
    ) -> Sample:
        command = [str(self.binary), "bench", "--json", f"--topic={TOPIC}"]
        command += server.tls_flags if workload.tls else [f"--bootstrap={server.address}"]
        command += workload.flags() + flags
        # Pages that something else left dirty would be written in this run's time.
        os.sync()
        for pid in server.pids:
            machine.reset_peak_memory(pid)
        started, broker_cpu_s, generator_cpu_s = time.monotonic(), _cpu_s(server), _children_cpu_s()
        output = machine.output_of(command, self.cpus)
        seconds = time.monotonic() - started
        broker_cpu_s = _cpu_s(server) - broker_cpu_s
        generator_cpu_s = _children_cpu_s() - generator_cpu_s

        report = json.loads(output)
        drained = report["backlog"]["records"] if backlog_records else 0
        if report["received"] != report["sent"] * workload.groups or report["duplicated"] or drained != backlog_records:
            raise ComparisonError(f"{' '.join(command)} did not read back what it wrote:\n{output}")
        gigabytes = (report["sent"] + uncounted_records + drained) * workload.record_bytes / GB
        return Sample(
            figure=_figure(workload, report),
            records_per_s=min(report["records_per_s"], report["consumed_records_per_s"] / workload.groups),
            seconds=seconds,
            written_bytes=report["sent"] * workload.record_bytes * workload.replicas,
            cpu_s_per_gb=broker_cpu_s / gigabytes,
            peak_memory_bytes=sum(map(machine.peak_memory_bytes, server.pids)),
            generator_cpu_s_per_gb=generator_cpu_s / gigabytes,
            generator_cores=generator_cpu_s / seconds,
            end_to_end_latency_us=report["end_to_end_latency_us"],
        )


def _figure(workload: Workload, report: dict[str, Any]) -> float:
    match workload.measure:
        # Until the last record has been read, so that a broker gains nothing by starving its consumers.
        case Measure.BYTES | Measure.READ:
            return float(report["consumed_records_per_s"] * workload.record_bytes)
        case Measure.RECORDS:
            return float(report["consumed_records_per_s"])
        case Measure.DRAINED:
            return float(report["backlog"]["bytes_per_s"])
        case Measure.TRANSACTIONS:
            return float(report["transactions_per_s"])
        case Measure.P99:
            return float(report["end_to_end_latency_us"]["p99"])
        case Measure.VISIBLE:
            return float(report["commit_to_visible_us"]["p99"])


def _cpu_s(server: Server) -> float:
    return sum(map(machine.cpu_seconds, server.pids))


def _children_cpu_s() -> float:
    """Counts only children that have ended, so no running broker."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
