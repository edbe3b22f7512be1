"""The rows of the table of failures in docs/cluster.md, one at a time, with default settings."""

import signal
import time
from collections.abc import Callable
from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from .availability import BOUND_S, PARTITIONS, TOPIC, Availability
from .clients import Clients
from .cluster import PATIENCE_S, Cluster, Node, expect, wait_for
from .nemesis import Nemesis
from .prometheus import Prometheus

# Less than the broker keeps in reserve, so that it counts the disk as full.
_LITTLE_ROOM = 7 << 20
_SLOW_BYTES_PER_S = 10_000_000
_MOVED_MB = 200
# More than the longest `for` among the alerts that are awaited.
_ALERT_PATIENCE_S = 700


class Sicknesses:
    def __init__(self, cluster: Cluster, nemesis: Nemesis, checked: Clients, waits_for_firing: bool) -> None:
        """`checked` are the clients whose history is checked afterwards."""
        self._checked = checked
        self._cluster, self._nemesis, self._waits_for_firing = cluster, nemesis, waits_for_firing
        self._clients, self._prometheus = Availability(cluster), Prometheus(cluster)
        self._settings = {"bootstrap.servers": cluster.bootstrap, "log_level": 0}
        self._admin = AdminClient(self._settings)

    def run(self, only: list[str]) -> None:
        cases: list[Callable[[Node], None]] = [
            self.hung_disk,
            self.full_disk,
            self.cut_off,
            self.cut_off_by_resets,
            self.unreachable,
            self.cannot_dial,
            self.dead_node,
            self.cluster_ports_blocked,
            self.two_dead_nodes,
            self.all_disks_full,
            self.busy_disk,
        ]
        expect({it.__name__ for it in cases}.issuperset(only), f"there is no such case in {only}")
        with closing(self._prometheus), closing(self._clients):
            for turn, case in enumerate(it for it in cases if it.__name__ in only or not only):
                node = self._start_afresh(strikes_controller=(turn + self._nemesis.seed) % 2 == 0)
                print(f"{case.__name__} of node {node.number}:")
                case(node)
            self._start_afresh(strikes_controller=False)

    def _start_afresh(self, strikes_controller: bool) -> Node:
        """Ends the last fault, and returns the node for the next."""
        expect(self._nemesis.restore(), "the cluster did not become whole again")

        def is_spread():
            return self._cluster.ask("cluster elect") is not None and len(set(self._leaders())) == 3

        expect(wait_for(is_spread), "the leaderships did not go back")
        self._clients.restart()
        expect(wait_for(self._clients.is_flowing), "the clients did not start")
        # librdkafka can deadlock if a broker leaves the metadata while a request to check an offset waits for
        # it: https://github.com/confluentinc/librdkafka/issues/5476. None waits once every partition is read.
        expect(self._checked.wait_until_all_read(), "the consumers did not get over the last fault")
        expect(wait_for(self._prometheus.is_watching), "Prometheus does not work")

        def is_quiet():
            return not any(it.is_critical or it.name == "NodeFenced" for it in self._prometheus.alerts())

        expect(wait_for(is_quiet, 30), f"a healthy cluster has alerts: {self._prometheus.alerts()}")
        controller = self._cluster.ask("cluster describe")["controller_id"]
        for node in self._cluster.nodes:
            node.forget_what_it_said()
        return next(it for it in self._cluster.nodes if (it.number == controller) == strikes_controller)

    def _partitions(self, asked: Node, topic: str = TOPIC) -> list:
        """As one node tells a new client."""
        client = AdminClient(self._settings | {"bootstrap.servers": asked.address})
        found = client.list_topics(topic, timeout=30).topics[topic].partitions
        return [found[index] for index in sorted(found)]

    def _leaders(self) -> list[int]:
        return [it.leader for it in self._partitions(self._cluster.nodes[0])]

    def _others(self, node: Node) -> list[Node]:
        return [it for it in self._cluster.nodes if it is not node]

    def _expect_clients_to_go_on(self) -> None:
        silence, what = self._clients.watch(at_least_s=8)
        print(f"  the longest wait was {silence:.1f} s, for a {what}")
        expect(silence < BOUND_S, f"no {what} for {silence:.1f} s")

    def _expect_alert(
        self,
        name: str,
        nodes: list[Node] | None,
        also: tuple[str, ...] = (),
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """For exactly these nodes, or for the cluster. No critical alert but those in `also` may be due."""
        wanted = {it.number for it in nodes} if nodes else {None}

        def is_raised() -> bool:
            meanwhile()
            alerts = [it for it in self._prometheus.alerts() if it.name == name]
            return {it.node for it in alerts if it.is_firing or not self._waits_for_firing} == wanted

        is_seen = wait_for(is_raised, _ALERT_PATIENCE_S if self._waits_for_firing else 30)
        alerts = self._prometheus.alerts()
        expect(is_seen, f"{name} is not raised for {wanted}: {alerts}")
        wrong = [it for it in alerts if it.is_critical and it.name not in (name, *also)]
        expect(not wrong, f"beside {name}, wrong alerts are raised: {wrong}")
        print(f"  {name} is {'firing' if self._waits_for_firing else 'pending'}")

    def _expect_log(self, node: Node, words: str) -> None:
        expect(wait_for(lambda: words in node.said_lately(), 10), f"node {node.number} did not log {words!r}")

    def _expect_ready(self, node: Node, is_ready: bool) -> None:
        def holds():
            return (node.probe("/live"), node.probe("/ready")) == (200, 200 if is_ready else 503)

        expect(wait_for(holds, 10), f"the probes of node {node.number} are wrong")

    def hung_disk(self, node: Node) -> None:
        node.loop_disk().freeze()
        self._expect_clients_to_go_on()
        leaders = [it.leader for it in self._partitions(node)]
        expect(set(leaders) == {it.number for it in self._others(node)}, f"the node names the leaders {leaders}")
        self._expect_log(node, "this node is fenced, because its disk")
        self._expect_ready(node, False)
        self._expect_alert("DiskStalled", [node])

    def full_disk(self, node: Node) -> None:
        expect(wait_for(lambda: node.disk.fill(_LITTLE_ROOM)), "the disk could not be filled")

        def is_out():
            return all(node.number not in it.isrs and it.leader > 0 for it in self._partitions(node))

        expect(wait_for(is_out, 5), "the node is still in sync after 5 s")
        self._expect_clients_to_go_on()
        self._expect_alert("DiskFull", [node])

    def cut_off_by_resets(self, node: Node) -> None:
        self.cut_off(node, resets=True)

    def cut_off(self, node: Node, resets: bool = False) -> None:
        self._cluster.isolate(node, resets)
        self._expect_clients_to_go_on()
        self._expect_log(node, "this node is cut off")
        self._expect_ready(node, False)
        self._expect_alert("NoController", [node])

    def unreachable(self, node: Node) -> None:
        self._cluster.block_dials(self._others(node), [node])
        self._expect_to_give_way(node, "cannot dial it")

    def cannot_dial(self, node: Node) -> None:
        self._cluster.block_dials([node], self._others(node))
        self._expect_to_give_way(node, "it cannot dial")

    def _expect_to_give_way(self, node: Node, logged: str) -> None:
        self._expect_clients_to_go_on()

        # Its connections may first have to time out, and it is fenced until then.
        def is_logged():
            return any(logged in it.said_lately() for it in self._cluster.nodes)

        expect(wait_for(is_logged, 30), f"the controller did not log {logged!r}")
        self._expect_alert("NodeUnreachable", None)
        self._cluster.ask("cluster elect")
        expect(all(it.leader != node.number for it in self._partitions(node)), "the node leads")
        self._expect_clients_to_go_on()

    def dead_node(self, node: Node) -> None:
        node.kill()
        self._expect_clients_to_go_on()
        self._expect_alert("Down", [node])
        self._expect_alert("NodeFenced", None, also=("Down",))

    def cluster_ports_blocked(self, _: Node) -> None:
        self._cluster.block_dials(self._cluster.nodes, self._cluster.nodes)
        for node in self._cluster.nodes:
            self._expect_ready(node, False)
        self._expect_alert("NoController", self._cluster.nodes)
        expect(self._cluster.ask("cluster describe") is None, "`cluster describe` succeeds without a controller")
        self._expect_reads(TOPIC, list(range(PARTITIONS)))

    def two_dead_nodes(self, node: Node) -> None:
        for other in self._others(node):
            other.signal(signal.SIGKILL)
        for other in self._others(node):
            other.kill()
        self._expect_ready(node, False)
        self._expect_alert("NoController", [node], also=("Down", "TooFewInSync"))
        self._expect_reads(TOPIC, [it.id for it in self._partitions(node) if it.leader == node.number])
        expect("cut off" not in node.said_lately(), "a node whose peers are plainly down turns clients away")

    def _expect_reads(self, topic: str, partitions: list[int]) -> None:
        expect(partitions, "there is nothing to read")
        with closing(Consumer(self._settings | {"group.id": "none", "enable.auto.commit": False})) as consumer:
            consumer.assign([TopicPartition(topic, it, OFFSET_BEGINNING) for it in partitions])
            read: set[int | None] = set()

            def poll():
                return read.update(it.partition() for it in consumer.consume(5000, 0.2) if not it.error())

            expect(wait_for(lambda: poll() or len(read) == len(partitions), BOUND_S), f"only {read} could be read")

    def _write_megabytes(self, topic: str, count: int, partitions: int) -> int:
        """Returns how many were acknowledged."""
        outcomes: list[bool] = []
        producer = Producer(self._settings | {"acks": "all", "message.max.bytes": 1_040_000})
        for number in range(count):

            def note(error, _):
                return outcomes.append(not error)

            producer.produce(topic, bytes(1_000_000), partition=number % partitions, on_delivery=note)
            if number % 4 == 3 and producer.flush(BOUND_S):
                break
        producer.flush(1)
        producer.purge()
        return sum(outcomes)

    def _delete_records(self, topic: str, partitions: int) -> None:
        for outcome in self._admin.delete_records([TopicPartition(topic, it, -1) for it in range(partitions)]).values():
            expect(not (error := outcome.exception(PATIENCE_S)), f"records could not be deleted: {error}")

    def all_disks_full(self, _: Node) -> None:
        """The cluster fills them itself, and they fill one after another."""
        cluster = self._cluster
        cluster.ask("topic create filler --partitions=3 --set segment.bytes=4000000")
        for node in cluster.nodes:
            expect(wait_for(lambda it=node: it.disk.fill((60 + 4 * it.number) << 20)), "a disk could not be filled")
        expect(self._write_megabytes("filler", 200, 3) < 200, "the disks did not fill up")
        for node in cluster.nodes:
            expect(wait_for(lambda it=node: it.disk.fill(_LITTLE_ROOM)), "a disk could not be filled")
        self._expect_alert("DiskFull", cluster.nodes, also=("TooFewInSync",))
        self._expect_reads("filler", [0, 1, 2])
        with closing(Consumer(self._settings | {"group.id": "on-full-disks"})) as consumer:
            consumer.commit(offsets=[TopicPartition("filler", 0, 1)], asynchronous=False)
        self._delete_records("filler", 3)
        expect(wait_for(self._clients.is_flowing, 30), "writes do not go on after the deletion")
        expect(cluster.ask("topic delete filler") is not None, "the topic could not be deleted")

    def busy_disk(self, node: Node) -> None:
        """Records move onto a slow disk, with no throttle set."""
        cluster, sources = self._cluster, [it.number for it in self._others(node)]
        topic = NewTopic("moved", replica_assignment=[sources, sources[::-1]] * 2, num_partitions=4)
        self._admin.create_topics([topic])["moved"].result(PATIENCE_S)
        expect(self._write_megabytes("moved", _MOVED_MB, 4) == _MOVED_MB, "the topic could not be filled")
        assert node.process
        node.loop_disk().throttle(node.process.pid, _SLOW_BYTES_PER_S)
        started = time.monotonic()
        for partition, first in enumerate([sources, sources[::-1]] * 2):
            to = ",".join(map(str, [*first, node.number]))
            moved = cluster.ask(f"cluster reassign --topic moved --partition {partition} --to {to} --no-wait")
            expect(moved is not None, "the move did not start")
        silence, what = 0.0, ""
        while not all(len(it.isrs) == 3 for it in self._partitions(node, "moved")):
            expect(time.monotonic() - started < PATIENCE_S, "the move does not end")
            silence, what = max((silence, what), self._clients.watch(at_least_s=1))
        rate = _MOVED_MB / (time.monotonic() - started)
        print(f"  the move ran at {rate:.1f} MB/s, and the longest wait was {silence:.1f} s, for a {what}")
        expect(rate * 1e6 < 1.2 * _SLOW_BYTES_PER_S, "the disk was not slow")
        expect(silence < BOUND_S, f"no {what} for {silence:.1f} s")

        def keep_it_busy() -> None:
            self._delete_records("moved", 4)
            expect(self._write_megabytes("moved", 20, 4) == 20, "a write to a busy disk failed")

        self._expect_alert("SlowFlushes", [node], meanwhile=keep_it_busy)
        expect(not any("fencing a node" in it.said_lately() for it in cluster.nodes), "a busy node was fenced")
        expect(cluster.ask("topic delete moved") is not None, "the topic could not be deleted")
