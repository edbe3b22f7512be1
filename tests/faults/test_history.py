"""The checker must find each anomaly, and none in a sound history."""

import pytest

from .history import NO_OFFSET, History, Seen, anomalies

A, B, C = (Seen("t", 0, offset, f"w {offset}") for offset in range(3))
X, Y = (Seen("ledger", partition, 0, f"v {partition} one") for partition in range(2))


def sound():
    return History(
        attempted={it.value for it in (A, B, C, X, Y)},
        acknowledged=[A._replace(offset=NO_OFFSET), B._replace(offset=NO_OFFSET), B, X],
        transactions={"one": ("unknown", [X.value, Y.value])},
        polled={"reader": [A, X, B, C]},
        grouped={"member": [A, B, A]},
        final=[A, B, C, X, Y],
    )


def test_a_sound_history_has_no_anomaly():
    assert list(anomalies(sound())) == []


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("lost", {"final": [A, C, X, Y]}),
        ("lost", {"final": [B, C, X, Y]}),
        ("lost", {"final": [A, B, C], "transactions": {"one": ("committed", [X.value, Y.value])}}),
        ("doubled", {"final": [A, B, C, C._replace(offset=3), X, Y]}),
        ("reordered", {"final": [A._replace(value=B.value), B._replace(value=A.value), C, X, Y]}),
        ("offsets disagree", {"grouped": {"member": [A._replace(value=C.value)]}}),
        ("read, then vanished", {"final": [A, B, X, Y]}),
        ("never written", {"attempted": set()}),
        ("aborted read", {"transactions": {"one": ("aborted", [X.value, Y.value])}}),
        ("half a transaction", {"final": [A, B, C, X]}),
        ("skipped", {"polled": {"reader": [A, C]}}),
        ("skipped", {"polled": {"reader": [B]}}),
        ("went back", {"polled": {"reader": [A, B, B]}}),
        ("stuck", {"stuck": ["reader"]}),
    ],
)
def test_an_anomaly_is_found(kind, change):
    assert kind in dict(anomalies(History(**vars(sound()) | change)))
