"""The schema registry, with Confluent's serializers and beside Apache Avro's library."""

import json
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from itertools import product

import pytest

from harness.avro_pairs import avro_pair
from harness.brokers import free_ports
from harness.cluster import Cluster
from harness.paths import BUILT, KAFKA
from harness.records import Record
from harness.schemas import FORMATS, SERIALIZERS, order_schema, run_serializer

pytestmark = pytest.mark.beyond_kafka

VALIDATED = {"confluent.value.schema.validation": "true", "schema.validation.level": "payload"}


@pytest.fixture(autouse=True)
def broker(new_broker):
    cluster = Cluster(new_broker)
    for node, port in zip(cluster.nodes.values(), free_ports(3), strict=True):
        node.registry = f"127.0.0.1:{port}"
        node.flags += ["--registry-listen", node.registry]
    try:
        cluster.start()
        yield cluster
        cluster.check_alive()
    finally:
        cluster.destroy()


def test_serializers_round_trip_an_evolving_schema_while_a_leader_is_killed(broker, wire):
    cases = list(product(SERIALIZERS, FORMATS))
    topics = {case: wire.create_topic("-".join(case), configs=VALIDATED) for case in cases}

    def round_trip(language, case, value, first_node):
        topic, schema_format = topics[case], case[1]
        nodes = sorted(broker.nodes.values(), key=lambda it: it is not first_node)
        written, read = run_serializer(
            language,
            urls=",".join(f"http://{it.registry}" for it in nodes),
            topic=topic,
            format=schema_format,
            schema=order_schema(schema_format, "note" in value),
            value=value,
            stored=[record.value.hex() for batch in wire.stored_batches(topic) for record in batch],
        )
        wire.append(topic, [Record(written)])
        return read

    for index, case in enumerate(cases):
        assert round_trip(case[0], case, {"id": 1}, broker.nodes[index % 3 + 1]) == [(1, "")]
    leader = broker.leader("__ringlane_schemas")
    leader.kill()
    for index, case in enumerate(cases):
        assert round_trip(case[0], case, {"id": 2, "note": "né"}, broker.running_nodes()[index % 2]) == [
            (1, ""),
            (2, "né"),
        ]
    broker.start()
    # Another language reads them too, through the node that was down.
    for case in cases:
        other = [*SERIALIZERS][[*SERIALIZERS].index(case[0]) - 1]
        assert round_trip(other, case, {"id": 3, "note": "x"}, leader) == [(1, ""), (2, "né"), (3, "x")]
        command = [leader.binary, "consume", topics[case], "--until-end", "--bootstrap", broker.address]
        assert [json.loads(line)["id"] for line in subprocess.check_output(command).splitlines()] == [1, 2, 3]


def test_avro_verdicts_are_those_of_apache_avro(broker):
    pairs = [[json.dumps(it) for it in avro_pair(seed)] for seed in range(3000)]
    jars = subprocess.check_output([KAFKA / "fetch", "avro"], text=True).strip()
    command = ["java", "-XX:TieredStopAtLevel=1", "-cp", f"{BUILT}/java:{jars}/*", "AvroVerdicts"]
    verdicts = subprocess.check_output(command, input="\n".join(map("\t".join, pairs)), text=True).split()
    changed = [verdict for verdict, (one, other) in zip(verdicts, pairs, strict=True) if one != other]
    assert min(changed.count("COMPATIBLE"), changed.count("INCOMPATIBLE")) > 500

    def post(path, schema):
        with closing(HTTPConnection(broker.nodes[1].registry, timeout=60)) as connection:
            connection.request("POST", path, json.dumps({"schema": schema}))
            response = connection.getresponse()
            answer = json.load(response)
        assert response.status == 200, (answer, schema)
        return answer

    for index, ((reader, writer), verdict) in enumerate(zip(pairs, verdicts, strict=True)):
        if reader != writer:
            post(f"/subjects/s{index}/versions", writer)
            answer = post(f"/compatibility/subjects/s{index}/versions/latest?verbose=true", reader)
            assert answer["is_compatible"] == (verdict == "COMPATIBLE"), (answer, reader, writer)
