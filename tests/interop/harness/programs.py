"""Java programs that run beside a scenario until it kills them: a Streams application, Connect, MirrorMaker."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from .paths import BUILT, KAFKA, LOGS
from .waiting import wait_for


class JavaProgram:
    """As a context, it runs from entry to exit. `jars` is an argument for tests/kafka/fetch."""

    def __init__(self, name: str, jars: str, main_class: str, *arguments: str | Path) -> None:
        folder = subprocess.check_output([KAFKA / "fetch", jars], text=True).strip()
        self.log = LOGS / f"{name}.log"
        self._command = [
            *("setpriv", "--pdeathsig=KILL", "java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"),
            *("-Dorg.slf4j.simpleLogger.showDateTime=true", "-cp", f"{BUILT}/java:{folder}/*", main_class, *arguments),
        ]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def wait_for(self, condition: Callable[[], object], what: str | Callable[[], str]) -> object:
        """Patiently, for these programs start slowly; but not once it has ended."""

        def holds() -> object:
            assert self._process.poll() is None, f"the program has ended; see {self.log}"
            return condition()

        return wait_for(holds, what, patience_s=180)


def write_properties(path: Path, settings: dict[str, Any]) -> Path:
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    return path
