"""Real clients ride through the loss of a node, and lose or repeat nothing."""

from collections.abc import Callable, Sequence

import pytest

from harness.clients import CLIENTS, Client
from harness.cluster import Cluster
from harness.groups import COOPERATIVE, Group, Style
from harness.records import numbered, offsets
from harness.waiting import wait_until_equal
from harness.wire import Wire

pytestmark = pytest.mark.three_nodes

IDEMPOTENT = {"enable.idempotence": True}


class Traffic:
    """For each client, a producer and a consumer of a topic of its own."""

    def __init__(self, connect: Callable[..., Client], wire: Wire, name: str, clients: Sequence[str]) -> None:
        self.clients = {wire.create_topic(f"{name}-{each}"): connect(each) for each in clients}
        self._consumers = {topic: client.assign(topic) for topic, client in self.clients.items()}
        self._sent = []
        for client in self.clients.values():
            client.open_producer(IDEMPOTENT)

    def advance(self) -> None:
        """Returns once all that was sent before has been consumed, with more on its way."""
        # kcat holds back its last records until more follow.
        count = len(self._sent) + 100
        self._send(500)
        for consumer in self._consumers.values():
            consumer.read(count)
        for _ in range(20):
            self._send(5)

    def _send(self, count: int) -> None:
        more = numbered(count, start=len(self._sent), size=50)
        for topic, client in self.clients.items():
            client.send(topic, more)
        self._sent += more

    def finish(self) -> None:
        for topic, client in self.clients.items():
            assert offsets(client.close_producer()) == list(range(len(self._sent))), client.name
            assert self._consumers[topic].read(len(self._sent)) == self._sent, client.name


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", "stop"])
def test_every_client_rides_through_the_loss_of_each_node(
    broker: Cluster, connect: Callable[..., Client], wire: Wire, name: str, how: str
) -> None:
    traffic = Traffic(connect, wire, name, CLIENTS)
    for node in broker.nodes.values():
        traffic.advance()
        getattr(node, how)()
        traffic.advance()
        broker.start()
    traffic.finish()


def test_producer_and_consumer_follow_a_killed_leader(
    broker: Cluster, connect: Callable[..., Client], wire: Wire, name: str
) -> None:
    traffic = Traffic(connect, wire, name, ["java"])
    traffic.advance()
    broker.leader(*traffic.clients).kill()
    traffic.advance()
    traffic.finish()


@pytest.mark.slow
def test_groups_keep_their_offsets_and_go_on_when_their_coordinators_die(
    broker: Cluster, connect: Callable[..., Client], wire: Wire, name: str
) -> None:
    styles = [COOPERATIVE, Style("franz-go", "consumer"), Style("confluent-kafka", "eager")]
    for style in styles:
        broker.start()
        group = Group(wire, connect, f"{name}-{style.client}")
        member = group.join(style)
        group.assert_serves(member)
        committed = group.committed()

        broker.coordinator(group.name).kill()
        group.wait_for_coordinator()
        wire.wait_for_topic(group.topic, group.partitions)

        wait_until_equal(group.committed, committed)
        group.assert_serves(member)
        member.stop()
