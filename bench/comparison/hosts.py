"""Where the load runs: on this machine beside the brokers, or on another over ssh."""

import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from . import machine
from .machine import LOOPBACK, ComparisonError


@dataclass(frozen=True)
class LoadHost:
    # The paths of `ringlane` and of bench/limits.rs's program, on that host.
    binary: Path
    limits: Path
    # The CPUs of this machine that its commands run on.
    cpus: list[int]
    # The command that runs a line on the other host. Empty for this machine.
    ssh: tuple[str, ...] = ()
    # This machine's address, as that host reaches it.
    broker_address: str = LOOPBACK

    def output_of(self, command: list[str]) -> str:
        return machine.output_of([*self.ssh, shlex.join(command)] if self.ssh else command, self.cpus)

    def copy_of(self, path: Path) -> Path:
        """Where that host can read the file."""
        if not self.ssh:
            return path
        copy = self.binary.with_name(path.name)
        _upload(self.ssh, path, copy)
        return copy


def _upload(ssh: tuple[str, ...], path: Path, copy: Path) -> None:
    target = shlex.quote(str(copy))
    with path.open("rb") as file:
        subprocess.run([*ssh, f"cat >{target} && chmod u+x {target}"], stdin=file, check=True)


@contextmanager
def remote_host(destination: str, ssh_command: str, binary: Path, limits: Path, cpus: list[int]) -> Iterator[LoadHost]:
    """Copies both programs into a temporary directory there, which is deleted afterwards."""
    ssh = (*shlex.split(ssh_command), "-o", "BatchMode=yes", "--", destination)
    # The first word of SSH_CONNECTION is the address that the connection came from.
    lines = machine.output_of([*ssh, 'echo "$SSH_CONNECTION"; mktemp -d'], cpus).splitlines()
    directory = Path(lines[-1])
    try:
        address = lines[-2].partition(" ")[0]
        if not address or ":" in address:
            raise ComparisonError(f"{destination} must be reached directly over IPv4, but it sees us as {address!r}")
        host = LoadHost(directory / "ringlane", directory / "limits", cpus, ssh, address)
        _upload(ssh, binary, host.binary)
        _upload(ssh, limits, host.limits)
        host.output_of([str(host.binary), "--version"])
        yield host
    finally:
        subprocess.run([*ssh, shlex.join(["rm", "-r", "--", str(directory)])], stdin=subprocess.DEVNULL, check=False)
