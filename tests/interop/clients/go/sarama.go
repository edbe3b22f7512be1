package main

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/IBM/sarama"
)

func saramaConfig(r request) (*sarama.Config, error) {
	config := sarama.NewConfig()
	if r.Assignor == "cooperative-sticky" {
		config.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{
			sarama.NewBalanceStrategyCooperativeSticky(),
		}
	}
	for name, value := range r.Settings {
		switch name {
		case "group.id":
		case "broker.version.fallback":
			version, err := sarama.ParseKafkaVersion(value.(string))
			if err != nil {
				return nil, err
			}
			config.Version = version
		case "max.partition.fetch.bytes":
			config.Consumer.Fetch.Default = int32(value.(float64))
			config.Consumer.Fetch.Max = config.Consumer.Fetch.Default
		case "group.instance.id":
			config.Consumer.Group.InstanceId = value.(string)
		case "session.timeout.ms":
			config.Consumer.Group.Session.Timeout = milliseconds(value)
		case "heartbeat.interval.ms":
			config.Consumer.Group.Heartbeat.Interval = milliseconds(value)
		case "auto.commit.interval.ms":
			config.Consumer.Offsets.AutoCommit.Interval = milliseconds(value)
		case "metadata.max.age.ms":
			config.Metadata.RefreshFrequency = milliseconds(value)
		case "auto.offset.reset":
			config.Consumer.Offsets.Initial = map[any]int64{"earliest": sarama.OffsetOldest}[value]
		default:
			return nil, fmt.Errorf("no sarama setting for %s", name)
		}
	}
	return config, nil
}

// consumeWithSarama only joins groups.
func consumeWithSarama(ctx context.Context, r request) error {
	config, err := saramaConfig(r)
	if err != nil {
		return err
	}
	group, err := sarama.NewConsumerGroup(r.seeds(), r.Settings["group.id"].(string), config)
	if err != nil {
		return err
	}
	// Consume returns at each eager rebalance and when the broker is away. An application calls it again.
	for ctx.Err() == nil {
		if err := group.Consume(ctx, r.Topics, saramaHandler{r}); err != nil {
			log.Print(err)
			time.Sleep(200 * time.Millisecond)
		}
	}
	return group.Close()
}

type saramaHandler struct{ request }

func (saramaHandler) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (saramaHandler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (h saramaHandler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	claimed := map[string][]int32{claim.Topic(): {claim.Partition()}}
	h.emitPartitions("assigned", claimed)
	defer h.emitPartitions("revoked", claimed)
	for {
		select {
		case <-session.Context().Done():
			return nil
		case got, open := <-claim.Messages():
			if !open {
				return nil
			}
			headers := []header{}
			for _, each := range got.Headers {
				headers = append(headers, header{string(each.Key), each.Value})
			}
			h.emit("record", record{
				Topic:     got.Topic,
				Partition: got.Partition,
				Offset:    got.Offset,
				Timestamp: got.Timestamp.UnixMilli(),
				Key:       got.Key,
				Value:     got.Value,
				Headers:   headers,
			})
			session.MarkMessage(got, "")
		}
	}
}
