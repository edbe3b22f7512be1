"""Transactional producers: those of client libraries, and one made of single requests."""

import uuid
from collections.abc import Callable
from typing import Any

from kafka.protocol.admin import DescribeProducersRequest, DescribeTransactionsRequest
from kafka.protocol.producer import (
    AddOffsetsToTxnRequest,
    AddPartitionsToTxnRequest,
    EndTxnRequest,
    InitProducerIdRequest,
    TxnOffsetCommitRequest,
)

from .clients import Client, each_client
from .errors import Code
from .records import Record
from .waiting import wait_for
from .wire import Wire, batch

TRANSACTING_CLIENTS = ("java", "franz-go", "confluent-kafka")
COMMITTED = {"isolation.level": "read_committed"}
UNCOMMITTED = {"isolation.level": "read_uncommitted"}
NOT_YET = {
    Code.COORDINATOR_LOAD_IN_PROGRESS,
    Code.COORDINATOR_NOT_AVAILABLE,
    Code.NOT_COORDINATOR,
    Code.CONCURRENT_TRANSACTIONS,
}

each_transacting_client = each_client(*TRANSACTING_CLIENTS)


class Transactor:
    """A library's producer, which has its producer id once this is made."""

    def __init__(self, client: Client, transactional_id: str, settings: dict[str, Any] | None = None) -> None:
        self._client, self._id = client, uuid.uuid4().hex
        self._step("open", settings={"transactional.id": transactional_id} | (settings or {}))

    def _step(self, step: str, **arguments: Any) -> Any:
        return self._client.call("transact", producer=self._id, step=step, **arguments)

    def begin(self) -> None:
        self._step("begin")

    def write(self, topic: str, records: list[Record]) -> list[int]:
        """Returns their offsets, once they are acknowledged."""
        receipts = self._step("write", topic=topic, records=[record.to_json() for record in records])
        return [each["offset"] for each in receipts]

    def end(self, commit: bool) -> None:
        self._step("end", commit=commit)

    def run(self, topic: str, records: list[Record], commit: bool = True) -> list[int]:
        """One whole transaction."""
        self.begin()
        written = self.write(topic, records)
        self.end(commit)
        return written

    def close(self) -> None:
        if self._client.driver.alive:
            self._step("close")


class BareTransactor:
    """Its calls return error codes, and are repeated only while the coordinator says to wait.

    With `kip_890` a write enrols its partition, and each end starts a new epoch.
    """

    def __init__(self, wire: Wire, name: str, kip_890: bool = False) -> None:
        self.wire, self.name, self.kip_890 = wire, name, kip_890
        self.id = self.epoch = -1
        self._sequences = {}

    def _settled(self, ask: Callable[[], Any], code: Callable[[Any], int] = lambda answer: answer.error_code) -> Any:
        return wait_for(lambda: code(answer := ask()) not in NOT_YET and answer, "the coordinator's answer")

    def _ask(self, request: Any, **how: Any) -> Any:
        return self._settled(lambda: self.wire.at_coordinator(self.name, "transaction").ask(request), **how)

    def _identity(self, prefix: str = "") -> dict[str, Any]:
        fields = {"transactional_id": self.name, "producer_id": self.id, "producer_epoch": self.epoch}
        return {prefix + name: value for name, value in fields.items()}

    def _take_epoch(self, answer: Any) -> None:
        if answer.error_code == Code.NONE:
            self.id, self.epoch, self._sequences = answer.producer_id, answer.producer_epoch, {}

    def init(self, timeout_ms: int = 60_000) -> int:
        """A producer that has an id already asks for its next epoch."""
        self.wire.find_coordinator(self.name, "transaction")
        answer = self._ask(InitProducerIdRequest[4](**self._identity(), transaction_timeout_ms=timeout_ms))
        self._take_epoch(answer)
        return answer.error_code

    def add(self, topic: str, *partitions: int) -> list[int]:
        """Returns a code for each partition, in their order."""
        topics = [AddPartitionsToTxnRequest.AddPartitionsToTxnTopic(name=topic, partitions=list(partitions))]
        request = AddPartitionsToTxnRequest[3](**self._identity("v3_and_below_"), v3_and_below_topics=topics)

        def codes(answer: Any) -> list[int]:
            results = answer.results_by_topic_v3_and_below[0].results_by_partition
            return [code for _, code in sorted((each.partition_index, each.partition_error_code) for each in results)]

        return codes(self._ask(request, code=lambda answer: codes(answer)[0]))

    def produce(
        self,
        topic: str,
        records: list[Record],
        partition: int = 0,
        sequence: int | None = None,
        version: int | None = None,
    ) -> int:
        """Without first adding the partition."""
        sequence = self._sequences.get((topic, partition), 0) if sequence is None else sequence
        data = batch(records, producer_id=self.id, epoch=self.epoch, sequence=sequence, transactional=True)
        version = version or (12 if self.kip_890 else 10)
        answer = self._settled(
            lambda: self.wire.produce(topic, data, partition, transactional_id=self.name, version=version)
        )
        if answer.error_code == Code.NONE:
            self._sequences[topic, partition] = sequence + len(records)
        return answer.error_code

    def write(self, topic: str, records: list[Record], partition: int = 0) -> None:
        if not self.kip_890:
            assert self.add(topic, partition) == [Code.NONE]
        assert self.produce(topic, records, partition) == Code.NONE

    def add_group(self, group: str) -> int:
        return self._ask(AddOffsetsToTxnRequest[3](**self._identity(), group_id=group)).error_code

    def commit_offset(self, group: str, topic: str, offset: int, version: int | None = None, **member: Any) -> int:
        """For partition 0, without first adding the group."""
        Topic = TxnOffsetCommitRequest.TxnOffsetCommitRequestTopic
        partitions = [Topic.TxnOffsetCommitRequestPartition(partition_index=0, committed_offset=offset)]
        request = TxnOffsetCommitRequest[version or (5 if self.kip_890 else 3)](
            **self._identity(), **member, group_id=group, topics=[Topic(name=topic, partitions=partitions)]
        )
        return self._settled(lambda: self.wire.at_coordinator(group).ask(request).topics[0].partitions[0]).error_code

    def end(self, commit: bool) -> int:
        answer = self._ask(EndTxnRequest[5 if self.kip_890 else 3](**self._identity(), committed=commit))
        if self.kip_890:
            self._take_epoch(answer)
        return answer.error_code

    def run(self, topic: str, records: list[Record], commit: bool = True) -> None:
        """One whole transaction."""
        self.write(topic, records)
        assert self.end(commit) == Code.NONE

    def describe(self) -> Any:
        request = DescribeTransactionsRequest[0](transactional_ids=[self.name])
        return self._ask(request, code=lambda answer: answer.transaction_states[0].error_code).transaction_states[0]


def producers(wire: Wire, topic: str, partition: int = 0) -> dict[int, Any]:
    """What the partition knows of each producer, by its id."""
    wanted = DescribeProducersRequest.TopicRequest(name=topic, partition_indexes=[partition])
    (found,) = wire.at_leader(topic, partition).ask(DescribeProducersRequest[0](topics=[wanted])).topics[0].partitions
    assert found.error_code == Code.NONE
    return {each.producer_id: each for each in found.active_producers}
