"""What the machine allows with no broker: the floor program, a bare socket, and fio."""

import json
import mmap
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from . import machine
from .hosts import LoadHost
from .machine import ROOT, ComparisonError, confined
from .workloads import GB

_MIB = 2**20
# The size of a shard's journal files together, which the floor program overwrites as a journal is overwritten.
_FLOOR_FILE_MIB = 64


@dataclass(frozen=True)
class Limit:
    """One run of what a workload is held against. Each has the figures that apply to it."""

    bytes_per_s: float | None = None
    cpu_s_per_gb: float | None = None
    cpu_us_per_record: float | None = None
    p50_us: float | None = None
    p99_us: float | None = None


def has_fio() -> bool:
    return shutil.which("fio") is not None


def build(directory: Path) -> Path:
    program = directory / "limits"
    directory.mkdir(exist_ok=True)
    subprocess.run(["rustc", "--edition=2024", "-O", "-o", program, ROOT / "bench/limits.rs"], cwd=ROOT, check=True)
    return program


@dataclass(frozen=True)
class Limits:
    program: Path
    # A directory on the disk to measure.
    parent: Path
    broker_cpus: list[int]
    load: LoadHost

    def floor(self, rate: int, seconds: float) -> Limit:
        records = int(rate * seconds)
        with tempfile.TemporaryDirectory(dir=self.parent) as directory:
            descriptor = os.open(Path(directory, "floor"), os.O_CREAT | os.O_RDWR | os.O_DIRECT | os.O_DSYNC)
            with open(descriptor, "rb+", buffering=0) as file, mmap.mmap(-1, _MIB) as aligned:
                for _ in range(_FLOOR_FILE_MIB):
                    file.write(aligned)
                report, cpu_s = self._run(["floor-server"], ["floor-client", rate, records], file)
        return Limit(cpu_us_per_record=1e6 * cpu_s / records, p50_us=report["p50"], p99_us=report["p99"])

    def socket(self, seconds: float) -> Limit:
        """The sender's CPU, with a stream for each of the brokers' cores."""
        streams = len(self.broker_cpus)
        report, cpu_s = self._run(["socket-server", streams], ["socket-client", streams, int(1000 * seconds)])
        return Limit(bytes_per_s=report["bytes"] / report["seconds"], cpu_s_per_gb=cpu_s / report["bytes"] * GB)

    def disk(self, total_bytes: int, reads: bool = False) -> Limit:
        """Direct writes of 1 MiB to new files, each flushed, by four jobs with four in flight. Or their reads."""
        job = ["--rw=read"] if reads else ["--rw=write", "--sync=dsync"]
        with tempfile.TemporaryDirectory(dir=self.parent) as directory:
            command = [*_fio(directory), *job, "--numjobs=4", "--iodepth=4", f"--size={total_bytes // 4 // _MIB}M"]
            output = machine.output_of([*command, "--group_reporting", "--output-format=json"], self.broker_cpus)
        # Notes, such as on laying out files, may come first.
        report = json.loads(output[output.index("{") :])["jobs"][0]
        return Limit(bytes_per_s=report["read" if reads else "write"]["bw_bytes"])

    @contextmanager
    def disk_busy(self, bytes_per_s: float) -> Iterator[None]:
        with tempfile.TemporaryDirectory(dir=self.parent) as directory:
            job = [
                "--rw=write",
                "--sync=dsync",
                "--size=1G",
                "--time_based",
                "--runtime=600",
                f"--rate={bytes_per_s:.0f}",
            ]
            with subprocess.Popen(confined(self.broker_cpus) + _fio(directory) + job, stdout=subprocess.DEVNULL) as fio:
                try:
                    yield
                    if fio.poll() is not None:
                        raise ComparisonError(f"fio ended early, with status {fio.returncode}")
                finally:
                    fio.kill()

    def _run(
        self, server: list[Any], client: list[Any], file: IO[bytes] | None = None
    ) -> tuple[dict[str, float], float]:
        """The client's report, and the server's CPU seconds."""
        address = self.load.broker_address
        command = [*confined(self.broker_cpus), *map(str, [self.program, server[0], address, *server[1:]])]
        with subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                assert process.stdout is not None
                port, before = int(process.stdout.readline()), machine.cpu_seconds(process.pid)
                output = self.load.output_of(
                    [*map(str, [self.load.limits, client[0], f"{address}:{port}", *client[1:]])]
                )
                # It has ended or is about to, but stays readable until it is waited for.
                return json.loads(output), machine.cpu_seconds(process.pid) - before
            finally:
                process.kill()


def _fio(directory: str) -> list[str]:
    # fio reads a colon as the end of a directory's name.
    escaped = directory.replace(":", "\\:")
    return ["fio", "--name=limit", f"--directory={escaped}", "--thread", "--ioengine=io_uring", "--direct=1", "--bs=1M"]
