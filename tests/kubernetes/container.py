"""One container's command as a process: with its volumes, its user, its capabilities and its seccomp profile."""

import ctypes
import json
import os
import resource
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

_ALLOW, _ERRNO, _MASKED_EQUAL = 0x7FFF0000, 0x00050000, 7
_CAP_SYS_RESOURCE = 24
_LOW_MEMLOCK = 64 << 10


class _Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


def _compile(profile: Path, into: IO[bytes]) -> None:
    """To BPF, with libseccomp, as container runtimes do."""
    rules, library = json.loads(profile.read_text()), ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_ERRNO | rules["defaultErrnoRet"]))
    for rule in rules["syscalls"]:
        given = rule.get("args", [])
        assert rule["action"] == "SCMP_ACT_ALLOW"
        assert all(it["op"] == "SCMP_CMP_MASKED_EQ" for it in given)
        masks = [_Comparison(it["index"], _MASKED_EQUAL, it["value"], it["valueTwo"]) for it in given]
        checks = (_Comparison * len(masks))(*masks)
        for name in rule["names"]:
            number = library.seccomp_syscall_resolve_name(name.encode())
            assert library.seccomp_rule_add_array(context, _ALLOW, number, len(given), checks) == 0, name
    assert library.seccomp_export_bpf(context, into.fileno()) == 0
    into.seek(0)


def _status(pid: int | str, field: str) -> str:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


def can_raise_limits() -> bool:
    return bool(int(_status("self", "CapEff"), 16) >> _CAP_SYS_RESOURCE & 1)


@dataclass
class Sandbox:
    """What the containers of a pod share."""

    network: str
    binary: Path
    hosts: Path
    log: Path


class Container:
    def __init__(
        self,
        sandbox: Sandbox,
        command: list[str],
        variables: dict[str, str],
        mounts: list[tuple[Path, dict[str, Any]]],
        security: dict[str, Any],
        profile: Path | None,
    ) -> None:
        assert security["readOnlyRootFilesystem"]
        assert security["capabilities"]["drop"] == ["ALL"]
        added = [name.lower() for name in security["capabilities"].get("add", [])]
        line = ["ip", "netns", "exec", sandbox.network]
        if "sys_resource" in added:
            # The host on which a pod would need that capability.
            hard = _LOW_MEMLOCK if can_raise_limits() else resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
            line += ["prlimit", f"--memlock={_LOW_MEMLOCK}:{hard}"]
        line += ["bwrap", "--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
        binds = [(Path(it), it, True) for it in ("/usr", "/bin", "/lib", "/lib64") if Path(it).exists()]
        binds += [(sandbox.binary, "/image/ringlane", True), (sandbox.hosts, "/etc/hosts", True)]
        binds += [(source, mount["mountPath"], mount.get("readOnly", False)) for source, mount in mounts]
        for source, target, is_read_only in binds:
            for parent in reversed(Path(target).parents[:-1]):
                line += ["--perms", "755", "--dir", str(parent)]
            line += ["--ro-bind" if is_read_only else "--bind", str(source), target]
        user, group = security["runAsUser"], security.get("runAsGroup", 0)
        kept = ",".join(["-all", *(f"+{name}" for name in added)])
        become = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", f"--bounding-set={kept}"]
        with tempfile.TemporaryFile() as program, sandbox.log.open("a") as log:
            if profile:
                _compile(profile, program)
                line += ["--seccomp", str(program.fileno())]
            self._process = subprocess.Popen(
                [*line, "--remount-ro", "/", "--chdir", "/", *become, "--inh-caps=-all", *command],
                env={"PATH": "/image:/usr/bin:/usr/sbin"} | variables,
                pass_fds=[program.fileno()],
                stdout=log,
                stderr=log,
            )

    def _pid(self) -> int:
        """Of the command, which is bubblewrap's child."""
        return int(Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text())

    def rights(self) -> tuple[int, int, bool]:
        """Its user, its capabilities, and whether seccomp filters it."""
        pid = self._pid()
        return int(_status(pid, "Uid")), int(_status(pid, "CapPrm"), 16), _status(pid, "Seccomp") == "2"

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def wait(self, timeout_s: float) -> int:
        return self._process.wait(timeout_s)

    def terminate(self) -> None:
        os.kill(self._pid(), signal.SIGTERM)
