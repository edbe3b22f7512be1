"""Produce throughput for a user whom ACLs bind, among 10,000 of them, beside a broker without an authorizer."""

import json
from pathlib import Path

from ..machine import progress
from .plan import SMALL, Result, Rig

_ACLS = 10_000
_TOPIC = "team-0-guarded-topic"
_SETTINGS = ("authorizer.enable=true", "allow.everyone.if.no.acl.found=true")


def measure(rig: Rig) -> Result:
    runs: dict[bool, list[float]] = {False: [], True: []}
    for number in range(1, rig.scale.rounds + 1):
        for has_acls, figures in runs.items():
            with rig.ringlane.directory() as directory:
                figures.append(_records_per_s(rig, directory, has_acls))
            progress(f"acls {number}/{rig.scale.rounds}: {figures[-1]:,.0f} records/s with {_ACLS * has_acls:,}")
    return Result(f"produce with {_ACLS:,} ACLs", "records/s", runs[True], "no authorizer", runs[False])


def _records_per_s(rig: Rig, directory: Path, has_acls: bool) -> float:
    with rig.ringlane.serving(directory, *(_SETTINGS if has_acls else ())) as server:
        if has_acls:
            # The cluster has no ACL, so the generator may make them. Its topic has, so they decide.
            others = [f"--principal=user-{index}" for index in range(_ACLS // 4 - 1)]
            names = [f"--topic=team-{index}-{'x' * (index % 16)}" for index in range(_ACLS // 4)]
            for line in (
                f"allow --principal=ANONYMOUS {' '.join(others)} --topic={_TOPIC}",
                f"allow --principal=user-0 {' '.join(others[1:])} --principal=auditor --topic=team-0 --prefixed",
                f"allow --principal=ANONYMOUS {' '.join(names)}",
                f"deny --principal=user-0 {' '.join(names)} --prefixed",
                "deny --principal=auditor --topic=*",
            ):
                rig.run(server, f"acl {line} --operation=all")
        report = rig.run(server, f"{SMALL} --topic={_TOPIC} --warmup=1s --duration={rig.scale.commit_s}s")
    return float(json.loads(report)["records_per_s"])
