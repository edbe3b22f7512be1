"""Share consumers of confluent-kafka, which act only when told to."""

from typing import Any

import confluent_kafka as ck

from librdkafka import translate

_consumers: dict[str, ck.ShareConsumer] = {}
# What each consumer's last poll returned.
_polled: dict[str, list[ck.Message]] = {}


def share(op: str, bootstrap: str, consumer: str, **arguments: Any) -> list[dict[str, Any]] | None:
    match op:
        case "share_open":
            _consumers[consumer] = ck.ShareConsumer(translate(bootstrap, arguments["settings"]))
            _consumers[consumer].subscribe(arguments["topics"])
        case "share_poll":
            _polled[consumer] = list(_consumers[consumer].poll(arguments["timeout_ms"] / 1000))
            return [_describe(message) for message in _polled[consumer]]
        case "share_acknowledge":
            for message, verdict in zip(_polled[consumer], arguments["verdicts"], strict=False):
                if verdict:
                    _consumers[consumer].acknowledge(message, ck.AcknowledgeType[verdict.upper()])
            for failure in filter(None, _consumers[consumer].commit_sync(20).values()):
                raise failure
        case "share_close":
            _polled.pop(consumer, None)
            _consumers.pop(consumer).close()
    return None


def _describe(message: ck.Message) -> dict[str, Any]:
    if message.error():
        raise ck.KafkaException(message.error())
    return {name: getattr(message, name)() for name in ("topic", "partition", "offset", "key", "value")} | {
        "timestamp": message.timestamp()[1],
        "headers": [{"key": key, "value": value} for key, value in message.headers() or ()],
        "delivery": message.delivery_count(),
    }
