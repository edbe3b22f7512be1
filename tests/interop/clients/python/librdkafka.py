"""Settings for librdkafka, which is inside both confluent-kafka and kcat."""

_NAMES = {
    "max.request.size": "message.max.bytes",
    "fetch.max.wait.ms": "fetch.wait.max.ms",
    "metadata.max.age.ms": "topic.metadata.refresh.interval.ms",
}


def translate(bootstrap, settings):
    translated = {"bootstrap.servers": bootstrap} | {_NAMES.get(name, name): value for name, value in settings.items()}
    if translated.get("auto.offset.reset") == "none":
        translated["auto.offset.reset"] = "error"
    if "fetch.max.bytes" in translated:
        # It refuses a fetch limit below the size of the largest message.
        translated["message.max.bytes"] = translated["fetch.max.bytes"]
    return translated
