"""The commands of the README and the manual, as they stand there."""

import os
import random
import re
import signal
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import pytest

from harness.oauth import Provider
from harness.paths import ROOT

pytestmark = pytest.mark.beyond_kafka

# Commands that name no broker get the one on this run's own loopback address.
PRELUDE = """set -e -o pipefail
ringlane() {
    [ "$1" != serve ] || exec "$BINARY" "$@" --memory 256MiB
    "$BINARY" "$@" --bootstrap "$ADDRESS"
}
"""


def shell_blocks(page: Path) -> list[str]:
    return re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(script: str, directory: Path, **variables: str) -> str:
    """What it prints. Whatever it leaves running is ended."""
    printed = directory / "printed"
    with printed.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-c", script], cwd=directory, env=os.environ | variables, stdout=output, start_new_session=True
        )
    try:
        assert shell.wait(timeout=120) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return printed.read_text()


def test_the_readmes_commands_work(broker: Any, tmp_path: Path):
    (commands,) = (block for block in shell_blocks(ROOT / "README.md") if "greetings" in block)
    # At full speed, its benchmark would write gigabytes.
    commands = commands.replace("target/release/", "").replace(" bench ", " bench --rate 1000 ")
    printed = run(PRELUDE + commands, tmp_path, BINARY=broker.binary, ADDRESS=broker.address)
    assert "hello" in printed.splitlines()
    assert re.search(r"^Lost +0$", printed, re.MULTILINE)


@pytest.mark.broker_settings({})
def test_the_steps_to_a_validated_topic_work(broker: Any, tmp_path: Path):
    (commands,) = (block for block in shell_blocks(ROOT / "docs/schemas.md") if "order.avsc" in block)
    assert run(PRELUDE + commands, tmp_path, BINARY=broker.binary, ADDRESS=broker.address).endswith('{"id":42}\n')


def follow_security_steps(settings_file: str, broker: Any, directory: Path, issuer: str = "") -> str:
    """Makes the certificate, and follows the steps that write that file."""
    # The steps name fixed ports, which are free on an address that nothing else has.
    host = "127." + ".".join(str(random.randint(1, 254)) for _ in range(3))
    certificate, *others = shell_blocks(ROOT / "docs/security.md")
    (steps,) = (block for block in others if settings_file in block)
    script = PRELUDE + (certificate + steps).replace("127.0.0.1", host).replace("https://login.example.com", issuer)
    return run(script, directory, BINARY=broker.binary, ADDRESS=f"{host}:9092", no_proxy=f"{host},127.0.0.1")


def test_the_steps_to_a_secure_cluster_work(broker: Any, tmp_path: Path):
    assert follow_security_steps("secure.toml", broker, tmp_path).endswith("paid\n")


def test_the_steps_to_company_logins_work(broker: Any, tmp_path: Path):
    for client in ("shop", "operator"):
        (tmp_path / f"{client}.secret").write_text(f"{client}-secret\n")
    with closing(Provider(lifetime_s=600)) as provider:
        printed = follow_security_steps("oauth.toml", broker, tmp_path, provider.issuer)
    assert '["User:operator","CreateTopics","orders","success"]\n' in printed
    assert printed.endswith('["User:operator","CreateAcls","orders","success"]\n')


def test_every_documented_command_line_is_understood(broker: Any, tmp_path: Path):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("tuning/*.md")]
    blocks = "".join(block for page in pages for block in shell_blocks(page)).replace("\\\n", "").replace(" 2>", " >")
    lines = re.findall(r"(?:^|\| )ringlane ([^|<>#&$\n]+)(?![^\n]*\$)", blocks, re.MULTILINE)
    assert len(lines) > 50
    # With --help last, everything before it is parsed and nothing is done.
    script = "set -e\n" + "".join(f'"$BINARY" {line} --help\n' for line in lines)
    assert run(script, tmp_path, BINARY=broker.binary).count("Usage:") == len(lines)
