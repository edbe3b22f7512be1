package main

import (
	"context"
	"flag"
	"fmt"
	"hash/crc32"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
)

var lives = flag.Int64("lives", 1, "for producers: how many come and go")

func transactionalBatch(id int64, epoch int16) []byte {
	const transactional, checkedFrom, lengthFrom = 0x10, 21, 12
	record := kmsg.Record{Value: []byte("brief")}
	record.Length = int32(len(record.AppendTo(nil)) - 1)
	now := time.Now().UnixMilli()
	batch := kmsg.RecordBatch{
		Magic: 2, Attributes: transactional, FirstTimestamp: now, MaxTimestamp: now,
		ProducerID: id, ProducerEpoch: epoch, NumRecords: 1, Records: record.AppendTo(nil),
	}
	bytes := batch.AppendTo(nil)
	batch.Length = int32(len(bytes) - lengthFrom)
	batch.CRC = int32(crc32.Checksum(bytes[checkedFrom:], crc32.MakeTable(crc32.Castagnoli)))
	return batch.AppendTo(nil)
}

func insist(attempt func() int16) {
	for {
		err := kerr.ErrorForCode(attempt())
		if !kerr.IsRetriable(err) {
			check(err)
			return
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// One transactional id, which writes one record and commits or aborts it.
func liveOnce(ctx context.Context, broker *kgo.Broker, number int64) {
	id := fmt.Sprint(*group, "-", number)
	var producer *kmsg.InitProducerIDResponse
	insist(func() int16 {
		request := kmsg.NewInitProducerIDRequest()
		request.TransactionalID, request.TransactionTimeoutMillis = &id, 60_000
		var err error
		producer, err = request.RequestWith(ctx, broker)
		check(err)
		return producer.ErrorCode
	})
	insist(func() int16 {
		batch := kmsg.ProduceRequestTopicPartition{
			Partition: int32(number % int64(*partitions)),
			Records:   transactionalBatch(producer.ProducerID, producer.ProducerEpoch),
		}
		topics := []kmsg.ProduceRequestTopic{{Topic: *topic, Partitions: []kmsg.ProduceRequestTopicPartition{batch}}}
		request := kmsg.ProduceRequest{TransactionID: &id, Acks: -1, TimeoutMillis: 30_000, Topics: topics}
		response, err := request.RequestWith(ctx, broker)
		check(err)
		return response.Topics[0].Partitions[0].ErrorCode
	})
	insist(func() int16 {
		request := kmsg.EndTxnRequest{
			TransactionalID: id, ProducerID: producer.ProducerID, ProducerEpoch: producer.ProducerEpoch,
			Commit: number/int64(*partitions)%2 == 0,
		}
		response, err := request.RequestWith(ctx, broker)
		check(err)
		return response.ErrorCode
	})
}

// Short-lived transactional producers per second, on a single broker.
func producers(ctx context.Context) float64 {
	var next atomic.Int64
	var running sync.WaitGroup
	started := time.Now()
	for range *clients {
		// Later versions name topics by id.
		client, err := kgo.NewClient(kgo.SeedBrokers(*bootstrap), kgo.MaxVersions(kversion.V4_0_0()))
		check(err)
		find := kmsg.FindCoordinatorRequest{CoordinatorType: 1, CoordinatorKeys: []string{*group}}
		_, err = find.RequestWith(ctx, client)
		check(err)
		running.Go(func() {
			for number := next.Add(1); number <= *lives; number = next.Add(1) {
				liveOnce(ctx, client.SeedBrokers()[0], number)
			}
		})
	}
	running.Wait()
	return float64(*lives) / time.Since(started).Seconds()
}
