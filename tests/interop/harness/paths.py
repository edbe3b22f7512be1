"""Where the harness finds its programs and leaves its logs."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
CLIENTS = ROOT / "tests/interop/clients"
KAFKA = ROOT / "tests/kafka"
BUILT = ROOT / "target/interop"
LOGS = BUILT / "logs"
