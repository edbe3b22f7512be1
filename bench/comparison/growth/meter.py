"""What brokers use above an idle one."""

from collections.abc import Sequence
from dataclasses import dataclass

from .. import machine
from ..brokers import Server


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    memory_bytes: int

    @classmethod
    def of(cls, servers: Sequence[Server]) -> "Cost":
        """All the CPU time since they started, and the sum of their peaks."""
        return cls(
            sum(machine.cpu_seconds(server.pid) for server in servers),
            sum(machine.peak_memory_bytes(server.pid) for server in servers),
        )

    def __sub__(self, idle: "Cost") -> "Cost":
        return Cost(self.cpu_s - idle.cpu_s, self.memory_bytes - idle.memory_bytes)

    def above_noise(self) -> "Cost":
        """The kernel counts CPU time in hundredths of a second, and gives memory in pages of up to 2 MiB."""
        return Cost(max(self.cpu_s, 0.05), max(self.memory_bytes, 2 << 20))
