"""Serves the harness's requests with one Python client, or with kcat."""

import importlib
import json
import sys

from channel import describe, from_json, write


def main():
    library = importlib.import_module("use_" + sys.argv[1].replace("-", "_"))
    producer = None
    consumers = {}

    def perform(op, bootstrap, **arguments):
        nonlocal producer
        match op:
            case "open_producer":
                producer = library.Producer(bootstrap, **arguments)
            case "send":
                for record in arguments["records"]:
                    producer.send(arguments["topic"], **from_json(record))
            case "close_producer":
                return producer.close()
            case "transact":
                return library.transact(bootstrap, **arguments)
            case "start_consumer":
                consumers[arguments["consumer"]] = library.Consumer(bootstrap, **arguments)
            case "stop_consumer":
                consumers.pop(arguments["consumer"]).stop()
            case _ if op.startswith("share_"):
                return library.share(op, bootstrap, **arguments)
            case _:
                return library.administer(op, bootstrap, **arguments)
        return None

    for line in sys.stdin:
        try:
            write({"result": perform(**json.loads(line))})
        except Exception as error:
            write({"error": describe(error, library.error_code)})


main()
