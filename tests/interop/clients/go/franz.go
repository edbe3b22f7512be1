package main

import (
	"context"
	"errors"
	"log"
	"net"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// producer holds a franz-go client and the outcome of each record given to it.
type producer struct {
	client   *kgo.Client
	outcomes []*kgo.ProduceResult
}

func openProducer(r request) (*producer, error) {
	client, err := newFranzClient(r, kgo.RecordPartitioner(kgo.ManualPartitioner()))
	return &producer{client: client}, err
}

func (p *producer) send(topic string, records []record) {
	for _, fields := range records {
		sent := &kgo.Record{Topic: topic, Partition: fields.Partition, Key: fields.Key, Value: fields.Value}
		if fields.Timestamp != 0 {
			sent.Timestamp = time.UnixMilli(fields.Timestamp)
		}
		for _, each := range fields.Headers {
			sent.Headers = append(sent.Headers, kgo.RecordHeader(each))
		}
		outcome := &kgo.ProduceResult{Record: sent}
		p.outcomes = append(p.outcomes, outcome)
		p.client.Produce(context.Background(), sent, func(_ *kgo.Record, err error) { outcome.Err = err })
	}
}

func (p *producer) close() ([]object, error) {
	defer p.client.Close()
	return p.receipts()
}

func (p *producer) receipts() ([]object, error) {
	if err := p.client.Flush(context.Background()); err != nil {
		return nil, err
	}
	receipts := []object{}
	for _, outcome := range p.outcomes {
		if outcome.Err != nil {
			return nil, outcome.Err
		}
		sent := outcome.Record
		receipts = append(receipts,
			object{"partition": sent.Partition, "offset": sent.Offset, "timestamp": sent.Timestamp.UnixMilli()})
	}
	return receipts, nil
}

func consumeWithFranz(ctx context.Context, r request) error {
	options := franzSubscription
	if r.Offsets != nil {
		options = franzAssignment
	}
	client, err := newFranzClient(r, options(r)...)
	if err != nil {
		return err
	}
	defer client.Close()
	for {
		fetches := client.PollFetches(ctx)
		for got := range fetches.RecordsAll() {
			r.emit("record", fromFranz(got))
		}
		if ctx.Err() != nil {
			return nil
		}
		for _, failure := range fetches.Errors() {
			if !isRejoining(failure.Err) {
				return failure.Err
			}
			log.Print(failure.Err)
		}
	}
}

// isRejoining tells the notice that a coordinator could not be reached, after which the client tries again by itself.
func isRejoining(err error) bool {
	var session *kgo.ErrGroupSession
	var network *net.OpError
	return errors.As(err, &session) && errors.As(session.Err, &network)
}

func franzAssignment(r request) []kgo.Opt {
	starts := map[int32]kgo.Offset{}
	for partition, offset := range r.Offsets {
		starts[partition] = kgo.NewOffset().At(offset)
	}
	return []kgo.Opt{kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{r.Topic: starts})}
}

func franzSubscription(r request) []kgo.Opt {
	report := func(event string) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, topics map[string][]int32) { r.emitPartitions(event, topics) }
	}
	options := []kgo.Opt{
		kgo.ConsumeTopics(r.Topics...),
		kgo.OnPartitionsAssigned(report("assigned")),
		kgo.OnPartitionsLost(report("revoked")),
		kgo.OnPartitionsRevoked(func(ctx context.Context, client *kgo.Client, topics map[string][]int32) {
			// The default callback, which this one replaces, commits too.
			if err := client.CommitUncommittedOffsets(context.WithoutCancel(ctx)); err != nil {
				log.Print("commit on revoking: ", err)
			}
			r.emitPartitions("revoked", topics)
		}),
	}
	if r.Pattern != "" {
		options = append(options, kgo.ConsumeRegex(), kgo.ConsumeTopics(r.Pattern))
	}
	if r.Assignor == "range" {
		options = append(options, kgo.Balancers(kgo.RangeBalancer()))
	}
	return options
}

func fromFranz(got *kgo.Record) record {
	headers := []header{}
	for _, each := range got.Headers {
		headers = append(headers, header(each))
	}
	return record{
		Topic:         got.Topic,
		Partition:     got.Partition,
		Offset:        got.Offset,
		Timestamp:     got.Timestamp.UnixMilli(),
		LogAppendTime: got.Attrs.TimestampType() == 1,
		Key:           got.Key,
		Value:         got.Value,
		Headers:       headers,
	}
}
