"""TLS, SASL, ACLs and quotas, with real clients and Kafka's own tools."""

import re
import subprocess
import time

import pytest

from harness.clients import Client
from harness.errors import ClientError, Code
from harness.paths import KAFKA
from harness.records import Record, numbered
from harness.security import CERTIFIED_USER, MECHANISMS, USER, Security
from harness.waiting import PATIENCE_S, wait_for

CLIENTS = ("java", "confluent-kafka", "franz-go", "kafka-python")
WAYS_IN = [("SSL", ""), ("SASL_PLAINTEXT", "SCRAM-SHA-256"), *(("SASL_SSL", each) for each in MECHANISMS)]


@pytest.fixture(scope="module")
def security(new_broker, tmp_path_factory):
    broker = new_broker()
    try:
        security = Security(broker, tmp_path_factory.mktemp("certificates"))
        broker.start()
        security.create_user()
        yield security
    finally:
        broker.destroy()


@pytest.fixture(autouse=True)
def broker(security):
    yield security.broker
    security.broker.check_alive()


@pytest.fixture
def enter(security, drivers):
    """Gives a client of one listener, and the settings that get it in."""
    clients = []

    def enter(name, protocol="SASL_SSL", mechanism="SCRAM-SHA-512", **options):
        clients.append(Client(name, security.address(protocol), drivers))
        return clients[-1], security.settings(name, protocol, mechanism, **options)

    yield enter
    for client in clients:
        client.close()


def run_tool(address, line):
    command = [KAFKA / "tool", *line.split(), "--bootstrap-server", address]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE_S)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def values(records):
    return [each.value for each in records]


@pytest.mark.parametrize("library", CLIENTS)
@pytest.mark.parametrize(
    ("protocol", "mechanism"),
    [pytest.param(*way, marks=() if way[1] == "SCRAM-SHA-512" else pytest.mark.slow) for way in WAYS_IN],
)
def test_client_gets_in_and_has_its_rights(security, enter, topic, library, protocol, mechanism):
    security.add_acls("topic", topic, "read", "write", user=USER if mechanism else CERTIFIED_USER)
    # Some clients name a group even when they join none.
    security.add_acls("group", "*", "describe", user="*")
    client, settings = enter(library, protocol, mechanism)
    sent = [*numbered(100), Record(b"x" * 500_000)]
    client.produce(topic, sent, settings)
    assert values(client.consume(topic, len(sent), settings=settings)) == values(sent)


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_wrong_password_is_reported(enter, topic, mechanism):
    client, settings = enter("java", mechanism=mechanism, password="wrong")
    with pytest.raises(ClientError) as refusal:
        client.produce(topic, numbered(1), settings)
    assert refusal.value.code == Code.SASL_AUTHENTICATION_FAILED


@pytest.mark.slow
@pytest.mark.parametrize("library", CLIENTS)
def test_producer_without_the_right_is_told(security, enter, wire, topic, library):
    security.add_acls("topic", topic, "read")
    security.add_acls("topic", f"{topic}-other", "write")
    client, settings = enter(library)
    with pytest.raises(ClientError) as refusal:
        client.produce(topic, numbered(1), settings)
    assert refusal.value.code == Code.TOPIC_AUTHORIZATION_FAILED
    assert wire.offset(topic) == 0


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_member_needs_its_group_and_loses_its_topic_at_once(security, enter, wire, topic, protocol):
    wire.append(topic, numbered(3))
    security.add_acls("topic", topic, "read")
    client, settings = enter("java")
    settings |= {"group.id": topic, "group.protocol": protocol, "auto.offset.reset": "earliest"}

    def failure_of(member):
        return wait_for(lambda: member.error, "the member to fail").code

    assert failure_of(client.start_consumer(topics=[topic], settings=settings)) == Code.GROUP_AUTHORIZATION_FAILED
    security.add_acls("group", topic, "read")
    member = client.start_consumer(topics=[topic], settings=settings)
    member.read(3)
    security.add_acls("topic", topic, "read", allow=False)
    assert failure_of(member) == Code.TOPIC_AUTHORIZATION_FAILED


@pytest.mark.slow
@pytest.mark.parametrize("library", CLIENTS)
def test_client_goes_on_past_the_end_of_its_login(security, enter, topic, library):
    security.add_acls("topic", topic, "read", "write")
    security.add_acls("group", "*", "describe", user="*")
    client, settings = enter(library)
    consumer, sent = client.assign(topic, settings=settings), numbered(8)
    client.open_producer(settings)
    for record in sent:
        client.send(topic, [record])
        time.sleep(0.6)
    client.close_producer()
    assert values(consumer.read(len(sent))) == values(sent)


@pytest.mark.slow
def test_acls_tool(broker, security, enter, topic):
    def listed():
        return run_tool(broker.address, f"acls --list --topic {topic} --resource-pattern-type match")

    selection = f"--allow-principal User:{USER} --producer --topic {topic[:-1]} --resource-pattern-type prefixed"
    run_tool(broker.address, f"acls --add {selection}")
    wait_for(lambda: set(re.findall(r"operation=(\w+)", listed())) == {"WRITE", "DESCRIBE", "CREATE"}, "the ACLs")
    client, settings = enter("java")
    client.produce(topic, numbered(1), settings)
    run_tool(broker.address, f"acls --remove --force {selection}")
    wait_for(lambda: "operation=" not in listed(), "the ACLs to go")


@pytest.mark.slow
def test_configs_tool_manages_users_and_quotas(broker, name):
    def described():
        return run_tool(broker.address, f"configs --describe {user}")

    user = f"--entity-type users --entity-name {name}"
    run_tool(broker.address, f"configs --alter {user} --add-config SCRAM-SHA-512=[iterations=8192,password=secret]")
    run_tool(broker.address, f"configs --alter {user} --add-config producer_byte_rate=1024,request_percentage=50")
    wait_for(lambda: "producer_byte_rate=1024.0" in described(), "the quota")
    assert "SCRAM-SHA-512=iterations=8192" in described()
    run_tool(broker.address, f"configs --alter {user} --delete-config SCRAM-SHA-512")
    run_tool(broker.address, f"configs --alter {user} --delete-config producer_byte_rate,request_percentage")
    wait_for(lambda: "=" not in described(), "the user to go")


@pytest.mark.slow
def test_producer_is_slowed_to_its_client_ids_quota(broker, enter, security, topic):
    security.add_acls("topic", topic, "write")
    quota = f"--entity-type clients --entity-name {topic}"
    run_tool(broker.address, f"configs --alter {quota} --add-config producer_byte_rate=100000")
    wait_for(lambda: "100000" in run_tool(broker.address, f"configs --describe {quota}"), "the quota")
    client, settings = enter("java")
    started = time.monotonic()
    client.produce(topic, [Record(b"x" * 50_000)] * 30, settings | {"client.id": topic})
    # Kafka lets ten seconds' worth through at once.
    assert time.monotonic() - started > 3
