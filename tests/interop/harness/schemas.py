"""Confluent's serializers, and two versions of a schema in each format.

A serializer's program reads a job as JSON. It registers the job's schema, serializes its value, and deserializes the
stored records and its own. It prints them as `written` and `read`. Records are in hex.
"""

import json
import subprocess
import sys
from typing import Any

from .paths import BUILT, CLIENTS

SERIALIZERS = {
    "python": [sys.executable, CLIENTS / "python/serializer.py"],
    "go": [BUILT / "go-serializer"],
    "javascript": ["node", CLIENTS / "node/serializer.js"],
}
FORMATS = ("avro", "protobuf", "json")


def order_schema(schema_format: str, has_note: bool) -> str:
    count = 2 if has_note else 1
    if schema_format == "avro":
        fields = [{"name": "id", "type": "int"}, {"name": "note", "type": "string", "default": ""}]
        return json.dumps({"type": "record", "name": "Order", "namespace": "shop", "fields": fields[:count]})
    if schema_format == "json":
        properties = dict([("id", {"type": "integer"}), ("note", {"type": "string"})][:count])
        return json.dumps({"title": "Order", "type": "object", "properties": properties, "additionalProperties": False})

    def field(name: str, number: int, kind: str) -> dict[str, Any]:
        return {"name": name, "jsonName": name, "number": number, "type": f"TYPE_{kind}", "label": "LABEL_OPTIONAL"}

    # A descriptor. Its import is one that serializers do not upload, and Order is not its first message.
    at = field("at", 9, "MESSAGE") | {"typeName": ".google.protobuf.Timestamp"}
    order = {"name": "Order", "field": [*[field("id", 1, "INT32"), field("note", 2, "STRING")][:count], at]}
    file = {"name": "order.proto", "package": "shop", "syntax": "proto3", "messageType": [{"name": "Other"}, order]}
    return json.dumps(file | {"dependency": ["google/protobuf/timestamp.proto"]})


def run_serializer(language: str, **job: Any) -> tuple[bytes, list[tuple[int, str]]]:
    """The new record, and the id and the note of each that was read."""
    printed = subprocess.check_output(SERIALIZERS[language], input=json.dumps(job), text=True, timeout=120)
    answer = json.loads(printed)
    return bytes.fromhex(answer["written"]), [(it["id"], it.get("note", "")) for it in answer["read"]]
