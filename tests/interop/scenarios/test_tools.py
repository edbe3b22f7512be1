"""Apache Kafka's own command-line tools, and kcat as a group's member."""

import json
import re
import subprocess

import pytest

from harness.groups import CONSUMER, EAGER
from harness.paths import KAFKA
from harness.records import numbered
from harness.transactions import BareTransactor
from harness.waiting import PATIENCE_S, wait_for, wait_until_equal
from harness.wire import EARLIEST


def output_of(command, stdin="", succeeds=True):
    finished = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=2 * PATIENCE_S)
    assert (finished.returncode == 0) == succeeds, finished.stdout + finished.stderr
    return finished.stdout if succeeds else finished.stdout + finished.stderr


@pytest.fixture
def tool(broker):
    """Runs a command line, of words without spaces, and returns what it prints."""

    def run(line, **options):
        return output_of([KAFKA / "tool", *line.split(), "--bootstrap-server", broker.address], **options)

    return run


def table(output):
    header, *rows = (line.split() for line in output.splitlines() if line.strip())
    return [dict(zip(header, row, strict=False)) for row in rows]


@pytest.mark.slow
def test_topics_tool(tool, wire, name):
    tool(f"topics --create --topic {name} --partitions 2 --config retention.ms=123456789")
    wire.wait_for_topic(name, partitions=2)
    tool(f"topics --alter --topic {name} --partitions 3")
    wire.wait_for_topic(name, partitions=3)

    assert name in tool("topics --list").split()
    described = tool(f"topics --describe --topic {name}")
    assert re.search(r"PartitionCount: 3\s+ReplicationFactor: 1\s+Configs: .*retention.ms=123456789", described)
    assert len(re.findall(r"Leader: 1\s+Replicas: 1\s+Isr: 1", described)) == 3
    assert name in tool(f"topics --create --topic {name}", succeeds=False)

    tool(f"topics --delete --topic {name}")
    wait_for(lambda: name not in wire.topic_names(), "the topic to go")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "setting"),
    [("topic", "retention.ms"), ("group", "consumer.session.timeout.ms"), ("broker", "max.connections")],
)
def test_configs_tool(tool, wire, topic, kind, setting):
    resource = "1" if kind == "broker" else topic
    configs, default = f"configs --entity-type {kind}s --entity-name {resource}", wire.configs(kind, resource)[setting]

    tool(f"{configs} --alter --add-config {setting}=54321")
    wait_until_equal(lambda: wire.configs(kind, resource)[setting], "54321")
    assert re.search(rf"{setting}=54321 sensitive=false synonyms={{DYNAMIC_", tool(f"{configs} --describe"))

    tool(f"{configs} --alter --delete-config {setting}")
    wait_until_equal(lambda: wire.configs(kind, resource)[setting], default)


@pytest.mark.slow
@pytest.mark.parametrize("style", [EAGER, CONSUMER], ids=["classic", "consumer"])
def test_consumer_groups_tool(tool, group, style):
    groups = f"consumer-groups --group {group.name}"
    member = group.join(style)
    group.assert_serves(member)

    assert group.name in tool("consumer-groups --list").split()
    assert [row["#PARTITIONS"] for row in table(tool(f"{groups} --describe --members"))] == ["6"]
    member.stop()
    group.produce(count=2)
    rows = table(tool(f"{groups} --describe"))
    assert [(row["CURRENT-OFFSET"], row["LOG-END-OFFSET"], row["LAG"]) for row in rows] == [("5", "7", "2")] * 6

    tool(f"{groups} --reset-offsets --topic {group.topic} --shift-by -4 --execute")
    assert group.committed() == dict.fromkeys(range(6), 1)
    tool(f"{groups} --delete")
    assert group.committed() == {}


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_console_producer_and_consumer(tool, topic, protocol):
    lines = "".join(f"trace:{n}\tkey-{n}\tvalue {n}\n" for n in range(20))
    producer = f"console-producer --topic {topic} --reader-property parse.key=true --reader-property parse.headers=true"
    consumer = (
        f"console-consumer --topic {topic} --group {topic} --from-beginning --max-messages 10"
        f" --command-property group.protocol={protocol}"
        " --formatter-property print.key=true --formatter-property print.headers=true"
    )
    tool(producer, stdin=lines)

    printed = tool(consumer) + tool(consumer)
    assert [line for line in printed.splitlines() if line.startswith("trace:")] == lines.splitlines()


@pytest.mark.slow
def test_perf_tests(tool, wire, name):
    wire.create_topic(name, partitions=4)
    produced = tool(f"producer-perf-test --topic {name} --num-records 20000 --record-size 500 --throughput -1")
    assert produced.splitlines()[-1].startswith("20000 records sent")
    assert sum(wire.offset(name, partition=index) for index in range(4)) == 20_000

    consumed = tool(f"consumer-perf-test --topic {name} --num-records 20000 --timeout 60000")
    header, figures = (line.split(", ") for line in consumed.splitlines()[-2:])
    assert figures[header.index("data.consumed.in.nMsg")] == "20000"


@pytest.mark.slow
def test_end_to_end_latency_tool(tool, wire, topic):
    assert "Percentiles" in tool(f"e2e-latency --topic {topic} --num-records 100 --producer-acks all --record-size 100")
    assert wire.offset(topic) == 100


@pytest.mark.slow
def test_offset_and_log_dir_tools(tool, wire, topic, tmp_path):
    size = wire.append(topic, numbered(10))
    assert tool(f"get-offsets --topic {topic}").split() == [f"{topic}:0:10"]
    (node,) = json.loads(tool(f"log-dirs --describe --topic-list {topic}").splitlines()[-1])["brokers"]
    assert [(each["partition"], each["size"]) for each in node["logDirs"][0]["partitions"]] == [(f"{topic}-0", size)]

    plan = tmp_path / "offsets.json"
    plan.write_text(json.dumps({"version": 1, "partitions": [{"topic": topic, "partition": 0, "offset": 4}]}))
    tool(f"delete-records --offset-json-file {plan}")
    assert wire.offset(topic, EARLIEST) == 4


@pytest.mark.slow
def test_cluster_tools(tool, wire):
    assert wire.metadata([]).cluster_id in tool("cluster cluster-id")
    assert re.search(r"Produce\(0\): 0 to \d+ \[usable", tool("broker-api-versions"))
    assert "SecurityDisabledException" in tool("acls --list", succeeds=False)


@pytest.mark.slow
def test_transactions_tool(broker, wire, topic):
    def tool(line):
        # This tool takes the address before its command.
        output = output_of([KAFKA / "tool", "transactions", "--bootstrap-server", broker.address, *line.split()])
        return output and table(output)

    producer = BareTransactor(wire, topic)
    producer.init()
    producer.write(topic, numbered(2))

    assert {row["TransactionalId"]: row["TransactionState"] for row in tool("list")}[topic] == "Ongoing"
    assert [row["TopicPartitions"] for row in tool(f"describe --transactional-id {topic}")] == [f"{topic}-0"]
    (row,) = tool(f"describe-producers --topic {topic} --partition 0")
    assert (row["ProducerId"], row["CurrentTransactionStartOffset"]) == (str(producer.id), "0")
    assert tool(f"find-hanging --topic {topic} --max-transaction-timeout 0") == []

    tool(f"abort --topic {topic} --partition 0 --start-offset 0")
    wait_until_equal(lambda: wire.stable_offset(topic), 3)

    producer.write(topic, numbered(1))
    tool(f"forceTerminateTransaction --transactionalId {topic}")
    wait_until_equal(lambda: wire.stable_offset(topic), 5)


@pytest.mark.slow
@pytest.mark.three_nodes
def test_reassignment_and_election_tools(broker, tool, wire, topic, tmp_path):
    wire.append(topic, sent := numbered(100))
    plan = tmp_path / "plan.json"

    def move_to(replicas):
        plan.write_text(json.dumps({"partitions": [{"topic": topic, "partition": 0, "replicas": replicas}]}))
        tool(f"reassign-partitions --reassignment-json-file {plan} --execute --throttle 1000000")
        wait_for(lambda: "is completed" in tool(f"reassign-partitions --reassignment-json-file {plan} --verify"), plan)

    move_to([1])
    move_to([3, 1])
    assert wire.configs("topic", topic)["follower.replication.throttled.replicas"] == ""
    tool(f"leader-election --election-type preferred --topic {topic} --partition 0")
    wait_until_equal(lambda: broker.leader(topic).id, 3)
    wire.wait_for_topic(topic)
    assert [record.value for each in wire.stored_batches(topic) for record in each] == [it.value for it in sent]

    quorum = [KAFKA / "tool", "metadata-quorum", "--bootstrap-server", broker.address, "describe", "--replication"]
    assert sorted(row["Status"] for row in table(output_of(quorum))) == ["Follower", "Follower", "Leader"]


def test_kcat_in_a_group(broker, group):
    command = ["kcat", "-b", broker.address, "-X", "auto.offset.reset=earliest", "-e", "-G", group.name, group.topic]
    for _ in range(2):
        sent = group.produce()
        assert sorted(output_of(command).split()) == sorted(record.value.decode() for record in sent)
        group.wait_for_commits()
