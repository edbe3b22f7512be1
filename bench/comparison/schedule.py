"""The order of runs: warm up, then alternate between the brokers and the machine's limits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import median

from .brokers import Broker
from .counts import Counts, count
from .limits import Limit, Limits, has_fio
from .machine import dirty_threshold_bytes, progress
from .runs import Generator, Sample
from .workloads import LONE, Effort, Measure, Workload, format_figure

# Enough to estimate a rate, and over in seconds on a slow broker.
_PROBE_RECORDS = 100_000


@dataclass(frozen=True)
class Outcome:
    workload: Workload
    ringlane: list[Sample]
    kafka: list[Sample]
    # The runs of each limit, by its name.
    limits: dict[str, list[Limit]]
    # Kafka with flush.messages=1.
    flushing: list[Sample] = field(default_factory=list)
    # Records per second, if the loop was open.
    rate: int | None = None
    counts: Counts | None = None


@dataclass
class Schedule:
    ringlane: Broker
    kafka: Broker
    generator: Generator
    limits: Limits
    effort: Effort
    _kafka_peaks: dict[Workload, float] = field(default_factory=dict)

    def compare(self, workload: Workload) -> Outcome:
        if workload.beside:
            return self._neighbour(workload)
        if workload.measure.is_latency:
            return self._latency(workload)
        return self._backlog(workload) if workload.measure is Measure.DRAINED else self._throughput(workload)

    def _throughput(self, workload: Workload) -> Outcome:
        # Each broker gets the number of records that keeps it busy for the same time.
        rates = {
            self.kafka.name: self._warm_up(self.kafka, workload, self.effort.warm_up_s),
            self.ringlane.name: self._warm_up(self.ringlane, workload, 1),
        }
        is_of_disk = workload.measure is Measure.BYTES and not workload.on_tmpfs
        least_bytes = self.effort.dirty_thresholds * dirty_threshold_bytes() if is_of_disk else 0
        least = least_bytes / workload.record_bytes / workload.replicas
        limits: dict[str, Callable[[], Limit]] = {}
        if workload.measure in (Measure.BYTES, Measure.READ):
            limits["socket"] = lambda: self.limits.socket(1)
        if is_of_disk and has_fio():
            limits["fio"] = lambda: self.limits.disk(self.effort.fio_bytes)
        outcome = self._alternate(
            workload,
            lambda it: self.generator.closed_loop(it, workload, max(least, rates[it.name] * self.effort.run_s)),
            limits,
        )
        self._kafka_peaks[workload] = median(sample.records_per_s for sample in outcome.kafka)

        def flushed(generator: Generator) -> Sample:
            probe = generator.closed_loop(self.kafka, workload, rates[self.kafka.name] / 20)
            return generator.closed_loop(self.kafka, workload, probe.records_per_s * self.effort.run_s)

        return outcome if workload.on_tmpfs else replace(outcome, flushing=self._flushing(flushed))

    def _backlog(self, workload: Workload) -> Outcome:
        size = self.effort.backlog_bytes
        progress(f"{workload.name}: warming up kafka")
        self.generator.drain(self.kafka, workload, size)
        outcome = self._alternate(
            workload,
            lambda broker: self.generator.drain(broker, workload, size),
            {"fio": lambda: self.limits.disk(self.effort.fio_bytes, reads=True)} if has_fio() else {},
        )
        return replace(outcome, flushing=self._flushing(lambda it: it.drain(self.kafka, workload, size)))

    def _latency(self, workload: Workload) -> Outcome:
        rate, run_s = workload.rate or self._half_of_kafkas_rate(workload), self.effort.run_s
        progress(f"{workload.name}: warming up at {rate:,} records/s")
        self.generator.open_loop(self.kafka, workload, rate, self.effort.warm_up_s / 2)
        self.generator.open_loop(self.ringlane, workload, rate, 1)
        outcome = self._alternate(
            workload,
            lambda it: self.generator.open_loop(it, workload, rate, run_s),
            {"floor": lambda: self.limits.floor(rate, run_s)} if workload.rate else {},
        )
        flushing = self._flushing(lambda it: it.open_loop(self.kafka, workload, rate, run_s))
        counts = count(self.generator, self.ringlane, workload, 5 * rate) if workload == LONE else None
        return replace(outcome, flushing=flushing, rate=rate, counts=counts)

    def _half_of_kafkas_rate(self, workload: Workload) -> int:
        pace = workload.paced_by
        assert pace is not None
        if pace not in self._kafka_peaks:
            records = self._warm_up(self.kafka, pace, self.effort.warm_up_s) * self.effort.run_s
            samples = [self.generator.closed_loop(self.kafka, pace, records) for _ in range(self.effort.rounds)]
            self._kafka_peaks[pace] = median(sample.records_per_s for sample in samples)
        return int(self._kafka_peaks[pace] / 2)

    def _neighbour(self, workload: Workload) -> Outcome:
        rate, run_s = workload.rate or 0, self.effort.run_s
        half = (self.limits.disk(self.effort.fio_bytes).bytes_per_s or 0) / 2
        progress(f"{workload.name}: warming up beside {half / 1e6:,.0f} MB/s")
        self.generator.beside(self.kafka, workload, self.effort.warm_up_s / 2, half)

        def floor() -> Limit:
            with self.limits.disk_busy(half):
                return self.limits.floor(rate, run_s)

        outcome = self._alternate(
            workload, lambda it: self.generator.beside(it, workload, run_s, half), {"floor": floor}
        )
        return replace(outcome, rate=rate)

    def _flushing(self, run: Callable[[Generator], Sample]) -> list[Sample]:
        generator = replace(self.generator, topic_settings=("flush.messages=1",))
        return [run(generator) for _ in range(self.effort.flushing_rounds)]

    def _warm_up(self, broker: Broker, workload: Workload, seconds: float) -> float:
        """Loads the broker for about this long, and returns the records per second that it came to."""
        progress(f"{workload.name}: warming up {broker.name}")
        sample = self.generator.closed_loop(broker, workload, _PROBE_RECORDS)
        remaining_s = seconds
        while remaining_s > 0:
            sample = self.generator.closed_loop(
                broker, workload, sample.records_per_s * min(seconds, self.effort.run_s)
            )
            remaining_s -= sample.seconds
        return sample.records_per_s

    def _alternate(
        self, workload: Workload, run: Callable[[Broker], Sample], limits: dict[str, Callable[[], Limit]]
    ) -> Outcome:
        outcome = Outcome(workload, [], [], {name: [] for name in limits})
        for number in range(1, self.effort.rounds + 1):
            for broker, samples in ((self.kafka, outcome.kafka), (self.ringlane, outcome.ringlane)):
                sample = run(broker)
                samples.append(sample)
                figure = format_figure(workload.measure, sample.figure)
                progress(
                    f"{workload.name} {number}/{self.effort.rounds}: {broker.name} {figure} ({sample.seconds:.1f} s)"
                )
            for name, measure in limits.items():
                outcome.limits[name].append(measure())
        return outcome
