"""Bounded waits. The bound only ends a scenario that is stuck: none asserts a speed."""

import time

PATIENCE_S = 45


def wait_for(condition, what, patience_s=PATIENCE_S):
    """Returns the first true value of `condition()`. `what` may be a function, to report late state."""
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {patience_s} s for {what() if callable(what) else what}")
        time.sleep(0.02)
    return value


def wait_until_equal(read, expected):
    """For changes that Kafka acknowledges before it shows them."""
    wait_for(lambda: read() == expected, lambda: f"{expected!r:.500}, but got {read()!r:.500}")
