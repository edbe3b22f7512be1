"""Confluent's serializers for Python. harness/schemas.py describes the job."""

import json
import sys
from collections.abc import Callable
from typing import Any

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory, timestamp_pb2

Codec = tuple[Callable[..., Any], Callable[..., Any]]


def protobuf(client: SchemaRegistryClient, schema: str) -> Codec:
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    pool.AddSerializedFile(json_format.Parse(schema, descriptor_pb2.FileDescriptorProto()).SerializeToString())
    order = message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Order"))
    write, read = ProtobufSerializer(order, client), ProtobufDeserializer(order, schema_registry_client=client)
    return lambda it, at: write(order(**it), at), lambda it, at: json_format.MessageToDict(read(it, at))


def main() -> None:
    job = json.load(sys.stdin)
    client, schema = SchemaRegistryClient({"url": job["urls"]}), job["schema"]
    match job["format"]:
        case "avro":
            write, read = AvroSerializer(client, schema), AvroDeserializer(client)
        case "json":
            write, read = JSONSerializer(schema, client), JSONDeserializer(None, schema_registry_client=client)
        case _:
            write, read = protobuf(client, schema)
    at = SerializationContext(job["topic"], MessageField.VALUE)
    written = write(job["value"], at).hex()
    print(json.dumps({"written": written, "read": [read(bytes.fromhex(it), at) for it in [*job["stored"], written]]}))


main()
