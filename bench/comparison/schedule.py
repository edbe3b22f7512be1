"""The order of runs: warm up, then alternate between the brokers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

from .brokers import Broker
from .machine import progress
from .report import Outcome, format_figure
from .runs import Generator, Sample
from .workloads import Effort, Workload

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
        return self._latency(workload, workload.paced_by) if workload.paced_by else self._throughput(workload)

    def _throughput(self, workload: Workload) -> Outcome:
        # Each broker gets the number of records that keeps it busy for the same time.
        rates = {
            self.kafka.name: self._warm_up(self.kafka, workload, self.effort.warm_up_s),
            self.ringlane.name: self._warm_up(self.ringlane, workload, 2),
        }
        ringlane, kafka = self._alternate(
            workload,
            lambda broker: self.generator.closed_loop(broker, workload, rates[broker.name] * self.effort.run_s),
        )
        self._kafka_peaks[workload] = median(sample.records_per_s for sample in kafka)
        return Outcome(workload, ringlane, kafka)

    def _latency(self, workload: Workload, pace: Workload) -> Outcome:
        if pace not in self._kafka_peaks:
            records = self._warm_up(self.kafka, pace, self.effort.warm_up_s) * self.effort.run_s
            samples = [self.generator.closed_loop(self.kafka, pace, records) for _ in range(self.effort.rounds)]
            self._kafka_peaks[pace] = median(sample.records_per_s for sample in samples)
        rate = int(self._kafka_peaks[pace] / 2)

        progress(f"{workload.name}: warming up kafka at {rate:,} records/s")
        self.generator.open_loop(self.kafka, workload, rate, self.effort.warm_up_s)
        ringlane, kafka = self._alternate(
            workload, lambda broker: self.generator.open_loop(broker, workload, rate, self.effort.run_s)
        )
        return Outcome(workload, ringlane, kafka, rate)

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
