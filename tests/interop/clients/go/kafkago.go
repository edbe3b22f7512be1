package main

import (
	"context"
	"fmt"
	"time"

	"github.com/segmentio/kafka-go"
)

// consumeWithKafkaGo only reads one given partition.
func consumeWithKafkaGo(ctx context.Context, r request) error {
	if len(r.Offsets) != 1 {
		return fmt.Errorf("kafka-go reads one partition, not %d", len(r.Offsets))
	}
	config := kafka.ReaderConfig{Brokers: r.seeds(), Topic: r.Topic, MaxWait: 500 * time.Millisecond}
	for name, value := range r.Settings {
		if name != "max.partition.fetch.bytes" {
			return fmt.Errorf("no kafka-go setting for %s", name)
		}
		config.MaxBytes = int(value.(float64))
	}
	for partition := range r.Offsets {
		config.Partition = int(partition)
	}
	reader := kafka.NewReader(config)
	defer reader.Close()
	if err := reader.SetOffset(r.Offsets[int32(config.Partition)]); err != nil {
		return err
	}
	for {
		got, err := reader.FetchMessage(ctx)
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		headers := []header{}
		for _, each := range got.Headers {
			headers = append(headers, header{each.Key, each.Value})
		}
		r.emit("record", record{
			Topic:     got.Topic,
			Partition: int32(got.Partition),
			Offset:    got.Offset,
			Timestamp: got.Time.UnixMilli(),
			Key:       got.Key,
			Value:     got.Value,
			Headers:   headers,
		})
	}
}
