"""Logins with tokens from a real OpenID provider."""

import time
from contextlib import ExitStack, closing

import pytest

from harness.clients import Client
from harness.drivers import Driver
from harness.errors import ClientError, Code
from harness.oauth import Provider
from harness.records import numbered

CLIENTS = ("java", "confluent-kafka", "franz-go")
LIFETIME_S = 8


@pytest.fixture
def provider():
    with closing(Provider(LIFETIME_S)) as provider:
        yield provider


@pytest.fixture(autouse=True)
def broker(new_broker):
    """Each scenario starts it."""
    broker = new_broker()
    try:
        yield broker
        broker.check_alive()
    finally:
        broker.destroy()


@pytest.fixture
def enter(broker, provider):
    """Starts the broker with further settings, and gives a client of each kind."""
    with ExitStack() as cleanup:

        def enter(settings, names=CLIENTS):
            address = provider.secure(broker)
            broker.settings |= settings
            broker.start()
            drivers = {name: Driver(name, provider.java_option()) for name in names}
            for driver in drivers.values():
                cleanup.callback(driver.kill)
            return [Client(name, address, drivers) for name in names]

        yield enter


def produce_through(clients, provider, wire, phases):
    """Each client produces and consumes throughout. A phase is the keys to publish, and how many seconds it lasts."""
    sent = []
    topics = [wire.create_topic(client.name) for client in clients]
    consumers = [client.assign(client.name, settings=provider.settings(client.name)) for client in clients]
    for client in clients:
        client.open_producer(provider.settings(client.name))
    for keys, seconds in phases:
        provider.publish(*keys.split())
        for _ in range(seconds * 5):
            sent = numbered(len(sent) + 1)
            for client, topic in zip(clients, topics, strict=True):
                client.send(topic, sent[-1:])
            time.sleep(0.2)
    for client, consumer in zip(clients, consumers, strict=True):
        assert [each.offset for each in client.close_producer()] == list(range(len(sent))), client.name
        assert [each.value for each in consumer.read(len(sent))] == [each.value for each in sent], client.name


def test_clients_go_on_through_their_tokens_expiry_and_a_keys_rotation(enter, provider, wire):
    clients = enter({"sasl.oauthbearer.jwks.endpoint.refresh.ms": 1000})
    phases = [("first", 2), ("first second", 4), ("second first", LIFETIME_S + 2), ("second", LIFETIME_S)]
    produce_through(clients, provider, wire, phases)


@pytest.mark.slow
@pytest.mark.beyond_kafka
def test_a_key_may_sign_as_soon_as_it_is_published(enter, provider, wire):
    clients = enter({"sasl.oauthbearer.jwks.endpoint.url": f"{provider.issuer}/.well-known/openid-configuration"})
    produce_through(clients, provider, wire, [("first", 2), ("second first", 2 * LIFETIME_S)])


@pytest.mark.slow
def test_a_token_for_another_audience_is_reported(enter, provider, wire):
    (client,) = enter({"sasl.oauthbearer.expected.audience": "other"}, ["java"])
    with pytest.raises(ClientError, match="invalid_token") as refusal:
        client.produce(wire.create_topic("t"), numbered(1), provider.settings("java"))
    assert refusal.value.code == Code.SASL_AUTHENTICATION_FAILED
