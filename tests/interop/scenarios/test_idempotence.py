"""An idempotent producer's records are stored once and in order, whatever happens to the broker."""

from concurrent.futures import ThreadPoolExecutor, wait

from harness.clients import CLIENTS, each_client
from harness.errors import Code
from harness.records import numbered, offsets
from harness.wire import batch

IDEMPOTENT = {"enable.idempotence": True}


class BareProducer:
    def __init__(self, wire, topic):
        self.wire, self.topic, self.id = wire, topic, wire.init_producer_id()

    def send(self, sequence, epoch=0):
        """Sends two records, and returns the error and the first one's offset."""
        data = batch(numbered(2, start=sequence), producer_id=self.id, epoch=epoch, sequence=sequence)
        answer = self.wire.produce(self.topic, data)
        return answer.error_code, answer.base_offset


@each_client()
def test_batches_carry_one_producer_id_and_no_gap(client, wire, topic):
    sent = numbered(2000, size=1000)
    assert offsets(client.produce(topic, sent, IDEMPOTENT)) == list(range(len(sent)))

    stored = wire.stored_batches(topic)
    (producer_id,) = {each.producer_id for each in stored}
    assert producer_id >= 0
    assert [each.base_sequence for each in stored] == [each.base_offset for each in stored]
    assert client.consume(topic, len(sent)) == sent


def test_retry_of_the_last_five_batches_gets_the_first_offset(wire, topic):
    producer = BareProducer(wire, topic)
    for sequence in range(0, 12, 2):
        assert producer.send(sequence) == (Code.NONE, sequence)

    for sequence in range(2, 12, 2):
        assert producer.send(sequence) == (Code.NONE, sequence)
    assert wire.offset(topic) == 12


def test_gaps_and_old_epochs_are_refused(wire, topic):
    producer = BareProducer(wire, topic)
    assert producer.send(0) == (Code.NONE, 0)

    assert producer.send(4) == (Code.OUT_OF_ORDER_SEQUENCE_NUMBER, -1)
    assert producer.send(2, epoch=1) == (Code.OUT_OF_ORDER_SEQUENCE_NUMBER, -1)
    assert producer.send(0, epoch=1) == (Code.NONE, 2)
    assert producer.send(2, epoch=0) == (Code.INVALID_PRODUCER_EPOCH, -1)
    assert wire.offset(topic) == 4


def test_duplicates_and_used_ids_are_remembered_after_kill_9(broker, wire, topic):
    producer = BareProducer(wire, topic)
    for sequence in (0, 2, 4):
        assert producer.send(sequence) == (Code.NONE, sequence)
    ids = [producer.id] + [wire.init_producer_id() for _ in range(10)]

    broker.crash_and_restart()
    wire.wait_for_topic(topic)

    # Kafka's snapshot of a producer holds only its last batch.
    for sequence in (4, 6):
        assert producer.send(sequence) == (Code.NONE, sequence)
    assert wire.offset(topic) == 8
    ids += [wire.init_producer_id() for _ in range(10)]
    assert len(set(ids)) == len(ids)


def test_every_client_produces_and_consumes_through_kill_9(broker, connect, wire, name):
    clients = {wire.create_topic(f"{name}-{each}"): connect(each) for each in CLIENTS}
    consumers = {topic: client.assign(topic) for topic, client in clients.items()}
    sent = []

    def send_more(count):
        more = numbered(count, start=len(sent), size=50)
        for topic, client in clients.items():
            client.send(topic, more)
        sent.extend(more)

    for client in clients.values():
        client.open_producer(IDEMPOTENT)
    send_more(500)
    for consumer in consumers.values():
        consumer.read(100)
    # Small rounds, so that every client has records on their way when the broker dies.
    for _ in range(20):
        send_more(5)
    broker.kill()
    # Java's send blocks once the client has given up on its metadata, until the broker is back.
    with ThreadPoolExecutor(len(clients)) as pool:
        more = numbered(20, start=len(sent), size=50)
        sending = [pool.submit(client.send, topic, more) for topic, client in clients.items()]
        wait(sending, timeout=1)
        broker.start()
        for each in sending:
            each.result()
        sent.extend(more)
    send_more(500)

    for topic, client in clients.items():
        assert offsets(client.close_producer()) == list(range(len(sent))), client.name
        assert consumers[topic].read(len(sent)) == sent, client.name
        assert wire.offset(topic) == len(sent), client.name
