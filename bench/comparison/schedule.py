"""The order of runs: warm up, then alternate between the brokers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import median

from .brokers import Broker
from .machine import dirty_threshold_bytes, progress
from .report import Outcome, format_figure
from .runs import Generator, Sample
from .workloads import Effort, Measure, Workload

# Enough to estimate a rate, and over in seconds on a slow broker.
_PROBE_RECORDS = 100_000


@dataclass
class Schedule:
    ringlane: Broker
    kafka: Broker
    generator: Generator
    effort: Effort
    _kafka_peaks: dict[Workload, float] = field(default_factory=dict)

    def compare(self, workload: Workload) -> Outcome:
        if workload.paced_by:
            return self._latency(workload, workload.paced_by)
        return self._backlog(workload) if workload.measure is Measure.DRAINED else self._throughput(workload)

    def _throughput(self, workload: Workload) -> Outcome:
        # Each broker gets the number of records that keeps it busy for the same time.
        rates = {
            self.kafka.name: self._warm_up(self.kafka, workload, self.effort.warm_up_s),
            self.ringlane.name: self._warm_up(self.ringlane, workload, 1),
        }
        least_bytes = self.effort.dirty_thresholds * dirty_threshold_bytes() if workload.measure is Measure.BYTES else 0
        least = least_bytes / workload.record_bytes / workload.replicas
        ringlane, kafka = self._alternate(
            workload,
            lambda it: self.generator.closed_loop(it, workload, max(least, rates[it.name] * self.effort.run_s)),
        )
        self._kafka_peaks[workload] = median(sample.records_per_s for sample in kafka)

        def flushed(generator: Generator) -> Sample:
            probe = generator.closed_loop(self.kafka, workload, rates[self.kafka.name] / 20)
            return generator.closed_loop(self.kafka, workload, probe.records_per_s * self.effort.run_s)

        return Outcome(workload, ringlane, kafka, self._flushing(flushed))

    def _backlog(self, workload: Workload) -> Outcome:
        size = self.effort.backlog_bytes
        progress(f"{workload.name}: warming up kafka")
        self.generator.drain(self.kafka, workload, size)
        ringlane, kafka = self._alternate(workload, lambda broker: self.generator.drain(broker, workload, size))
        return Outcome(workload, ringlane, kafka, self._flushing(lambda it: it.drain(self.kafka, workload, size)))

    def _latency(self, workload: Workload, pace: Workload) -> Outcome:
        if pace not in self._kafka_peaks:
            records = self._warm_up(self.kafka, pace, self.effort.warm_up_s) * self.effort.run_s
            samples = [self.generator.closed_loop(self.kafka, pace, records) for _ in range(self.effort.rounds)]
            self._kafka_peaks[pace] = median(sample.records_per_s for sample in samples)
        rate, run_s = int(self._kafka_peaks[pace] / 2), self.effort.run_s

        progress(f"{workload.name}: warming up at {rate:,} records/s")
        self.generator.open_loop(self.kafka, workload, rate, self.effort.warm_up_s / 2)
        self.generator.open_loop(self.ringlane, workload, rate, 1)
        ringlane, kafka = self._alternate(workload, lambda it: self.generator.open_loop(it, workload, rate, run_s))
        flushing = self._flushing(lambda it: it.open_loop(self.kafka, workload, rate, run_s))
        return Outcome(workload, ringlane, kafka, flushing, rate)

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

    def _alternate(self, workload: Workload, run: Callable[[Broker], Sample]) -> tuple[list[Sample], list[Sample]]:
        samples: dict[str, list[Sample]] = {self.ringlane.name: [], self.kafka.name: []}
        for number in range(1, self.effort.rounds + 1):
            for broker in (self.kafka, self.ringlane):
                sample = run(broker)
                samples[broker.name].append(sample)
                figure = format_figure(workload.measure, sample.figure)
                progress(
                    f"{workload.name} {number}/{self.effort.rounds}: {broker.name} {figure} ({sample.seconds:.1f} s)"
                )
        return samples[self.ringlane.name], samples[self.kafka.name]
