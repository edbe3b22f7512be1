"""One run: the load generator against one emptied broker, and what both spent on it."""

import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from . import machine
from .brokers import MEMORY_MIB, TOPIC, Broker, Server
from .hosts import LoadHost
from .machine import ComparisonError
from .workloads import GB, Measure, Workload

# Sent before the measured records, as a share of them: it opens segments and fills caches and journals.
_LEAD_IN = 0.2
# What producers add while a backlog is drained.
_BACKLOG_RATE = 20_000
_OTHER_TOPIC = "neighbour"


@dataclass(frozen=True)
class Sample:
    figure: float
    records_per_s: float
    seconds: float
    written_bytes: int
    cpu_s_per_gb: float
    # Of the kernel's threads, and of writing back what the run left in the page cache.
    kernel_cpu_s_per_gb: float
    peak_memory_bytes: int
    generator_cpu_s_per_gb: float
    generator_cores: float
    end_to_end_latency_us: dict[str, int]


@dataclass(frozen=True)
class Generator:
    host: LoadHost
    topic_settings: tuple[str, ...] = ()

    def closed_loop(self, broker: Broker, workload: Workload, wanted_records: float) -> Sample:
        """As fast as the broker goes. Bounded by a count, since a duration would not bound the disk."""
        records = int(min(wanted_records, workload.most_records / (1 + _LEAD_IN)))
        with self.prepared(broker, workload) as server:
            self.drive(server, workload, [f"--records={int(records * _LEAD_IN)}", "--warmup=0s"])
            return self.drive(server, workload, [f"--records={records}", "--warmup=0s"])

    def open_loop(self, broker: Broker, workload: Workload, rate: int, wanted_s: float) -> Sample:
        with self.prepared(broker, workload) as server:
            return self._paced(server, workload, rate, wanted_s)

    def _paced(self, server: Server, workload: Workload, rate: int, wanted_s: float) -> Sample:
        milliseconds = int(1000 * min(wanted_s, workload.most_records / rate / (1 + _LEAD_IN)))
        # Within one start of the generator, so that making connections is not in the percentiles.
        lead_in_ms = int(milliseconds * _LEAD_IN)
        flags = [f"--rate={rate}", f"--duration={milliseconds}ms", f"--warmup={lead_in_ms}ms"]
        return self.drive(server, workload, flags, uncounted_records=rate * lead_in_ms // 1000)

    def beside(self, broker: Broker, workload: Workload, seconds: float, other_bytes_per_s: float) -> Sample:
        """The CPU and memory in the sample are those of both loads."""
        assert workload.rate is not None
        assert workload.beside is not None
        seconds = min(seconds, workload.beside.most_records * workload.beside.record_bytes / other_bytes_per_s / 2)
        rate = int(other_bytes_per_s / workload.beside.record_bytes)
        flags = [*workload.beside.flags(), f"--rate={rate}", f"--duration={seconds * (1 + _LEAD_IN) + 3:.0f}s"]
        with self.prepared(broker, workload) as server, ThreadPoolExecutor(1) as threads:
            self._run(server, ["topic", "create", _OTHER_TOPIC, f"--partitions={workload.beside.partitions}"])
            os.sync()
            other = threads.submit(self._run, server, ["bench", f"--topic={_OTHER_TOPIC}", *flags, "--warmup=0s"])
            sample = self._paced(server, workload, workload.rate, seconds)
            ended_first = other.done()
            other.result()
            broker.delete(_OTHER_TOPIC)
        if ended_first:
            raise ComparisonError(f"the load beside {workload.name} ended before the measurement did")
        return sample

    def drain(self, broker: Broker, workload: Workload, backlog_bytes: int) -> Sample:
        records = backlog_bytes // workload.record_bytes
        with self.prepared(broker, workload) as server:
            fill = replace(workload, consumers=0).flags()
            self._run(server, ["bench", f"--topic={TOPIC}", *fill, f"--records={records}"])
            # Another topic's records take the place of the last in Ringlane's cache, which is a fifth of its memory.
            self._run(server, ["bench", *fill, f"--records={MEMORY_MIB * 2**20 // 3 // workload.record_bytes}"])
            machine.drop_from_page_cache(server.directory)
            flags = ["--drain", f"--rate={_BACKLOG_RATE}", "--duration=60s"]
            return self.drive(server, workload, flags, backlog_records=records)

    @contextmanager
    def prepared(self, broker: Broker, workload: Workload) -> Iterator[Server]:
        with broker.emptied() as server:
            settings = [f"--set={setting}" for setting in self.topic_settings]
            self._run(server, ["topic", "create", TOPIC, f"--partitions={workload.partitions}", *settings])
            yield server

    def _run(self, server: Server, words: list[str]) -> None:
        self.host.output_of([str(self.host.binary), *words, f"--bootstrap={server.address}"])

    def drive(
        self, server: Server, workload: Workload, flags: list[str], uncounted_records: int = 0, backlog_records: int = 0
    ) -> Sample:
        command = [str(self.host.binary), "bench", "--json", f"--topic={TOPIC}"]
        if workload.tls and server.tls:
            command += [f"--bootstrap={server.tls[0]}", f"--tls-ca={self.host.copy_of(server.tls[1])}"]
        else:
            command += [f"--bootstrap={server.address}"]
        command += workload.flags() + flags
        # Beside another load, a sync would not end.
        sync: Callable[[], None] = (lambda: None) if workload.beside else os.sync
        # Pages that something else left dirty would be written in this run's time.
        sync()
        for pid in server.pids:
            machine.reset_peak_memory(pid)
        kernel_before = machine.kernel_cpu_seconds()
        started, broker_cpu_s = time.monotonic(), _cpu_s(server)
        output = self.host.output_of(command)
        seconds = time.monotonic() - started
        broker_cpu_s = _cpu_s(server) - broker_cpu_s
        sync_cpu_s = -time.thread_time()
        sync()
        sync_cpu_s += time.thread_time()
        kernel = machine.kernel_cpu_seconds().items()
        kernel_cpu_s = sync_cpu_s + sum(max(0, after - kernel_before.get(pid, 0)) for pid, after in kernel)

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
            kernel_cpu_s_per_gb=kernel_cpu_s / gigabytes,
            peak_memory_bytes=sum(map(machine.peak_memory_bytes, server.pids)),
            generator_cpu_s_per_gb=report["cpu_seconds"] / ((report["sent"] + drained) * workload.record_bytes / GB),
            generator_cores=report["cpu_seconds"]
            / max(report["seconds"], report["received"] / report["consumed_records_per_s"]),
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
