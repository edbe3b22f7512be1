package main

import (
	"context"
	"fmt"

	"github.com/twmb/franz-go/pkg/kgo"
)

// transactors holds the transactional producers, by the ids that the harness gives them.
var transactors = map[string]*kgo.Client{}

func init() {
	franzChoices["isolation.level=read_committed"] = []kgo.Opt{kgo.FetchIsolationLevel(kgo.ReadCommitted())}
	franzChoices["isolation.level=read_uncommitted"] = []kgo.Opt{kgo.FetchIsolationLevel(kgo.ReadUncommitted())}
}

func transactorOptions(r request) []kgo.Opt {
	options := []kgo.Opt{
		kgo.SeedBrokers(r.seeds()...),
		kgo.TransactionalID(r.Settings["transactional.id"].(string)),
		kgo.RecordPartitioner(kgo.ManualPartitioner()),
	}
	if timeout, ok := r.Settings["transaction.timeout.ms"]; ok {
		options = append(options, kgo.TransactionTimeout(milliseconds(timeout)))
	}
	return options
}

func transact(r request) (any, error) {
	ctx, client := context.Background(), transactors[r.Producer]
	switch r.Step {
	case "open":
		return nil, openTransactor(ctx, r)
	case "begin":
		return nil, client.BeginTransaction()
	case "write":
		writing := producer{client: client}
		writing.send(r.Topic, r.Records)
		return writing.receipts()
	case "end":
		return nil, client.EndTransaction(ctx, kgo.TransactionEndTry(r.Commit))
	case "close":
		client.Close()
		delete(transactors, r.Producer)
		return nil, nil
	case "copy":
		return nil, copyInTransaction(ctx, r)
	}
	return nil, fmt.Errorf("unknown step %s", r.Step)
}

func openTransactor(ctx context.Context, r request) error {
	client, err := kgo.NewClient(transactorOptions(r)...)
	if err != nil {
		return err
	}
	if _, _, err := client.ProducerID(ctx); err != nil {
		client.Close()
		return err
	}
	transactors[r.Producer] = client
	return nil
}

func copyInTransaction(ctx context.Context, r request) error {
	session, err := kgo.NewGroupTransactSession(append(transactorOptions(r),
		kgo.ConsumerGroup(r.Group),
		kgo.ConsumeTopics(r.Source),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()))...)
	if err != nil {
		return err
	}
	defer session.Close()
	if err := session.Begin(); err != nil {
		return err
	}
	var copies []*kgo.Record
	for len(copies) < r.Count {
		fetches := session.PollRecords(ctx, r.Count-len(copies))
		if err := fetches.Err(); err != nil {
			return err
		}
		for got := range fetches.RecordsAll() {
			copies = append(copies, &kgo.Record{Topic: r.Topic, Key: got.Key, Value: got.Value})
		}
	}
	if err := session.ProduceSync(ctx, copies...).FirstErr(); err != nil {
		return err
	}
	committed, err := session.End(ctx, kgo.TransactionEndTry(r.Commit))
	if err == nil && committed != r.Commit {
		return fmt.Errorf("the session aborted instead")
	}
	return err
}
