"""What brokers use above an idle one."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass

from .. import machine
from ..brokers import Server

# More than any load takes.
_WARM_BYTES = 3 << 30


def warm_memory() -> None:
    """A virtual machine's first use of a page costs several times a later one. Only a large load would pay that."""
    with mmap.mmap(-1, _WARM_BYTES, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for position in range(0, _WARM_BYTES, mmap.PAGESIZE):
            memory[position] = 1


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

    @classmethod
    def idle(cls, servers: Sequence[Server]) -> "Cost":
        """Of brokers that have just started, without the memory that they took only to start."""
        for server in servers:
            machine.reset_peak_memory(server.pid)
        return cls.of(servers)

    def __sub__(self, idle: "Cost") -> "Cost":
        return Cost(self.cpu_s - idle.cpu_s, max(0, self.memory_bytes - idle.memory_bytes))

    def above_noise(self) -> "Cost":
        """The kernel counts CPU time in hundredths of a second, and gives memory in pages of up to 2 MiB."""
        return Cost(max(self.cpu_s, 0.05), max(self.memory_bytes, 2 << 20))
