package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/twmb/franz-go/pkg/kadm"
)

var adminOperations = map[string]func(context.Context, *kadm.Client, request) (any, error){
	"create_topic": createTopic,
	"list_topics":  listTopics,
	"list_offset":  listOffset,
}

func administer(r request) (any, error) {
	operation, known := adminOperations[r.Op]
	if !known {
		return nil, fmt.Errorf("unknown operation %s", r.Op)
	}
	client, err := newFranzClient(r)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	return operation(context.Background(), kadm.NewClient(client), r)
}

// explained adds the broker's own words to an error code.
func explained(err error, message string) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %s", err, message)
}

func createTopic(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	create := admin.CreateTopics
	if r.ValidateOnly {
		create = admin.ValidateCreateTopics
	}
	created, err := create(ctx, r.Partitions, r.Replicas, r.Configs, r.Topic)
	return nil, cmp.Or(err, explained(created[r.Topic].Err, created[r.Topic].ErrMessage))
}

func listTopics(ctx context.Context, admin *kadm.Client, _ request) (any, error) {
	topics, err := admin.ListTopics(ctx)
	return topics.Names(), err
}

func listOffset(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	var listed kadm.ListedOffsets
	var err error
	switch r.Timestamp {
	case -1:
		listed, err = admin.ListEndOffsets(ctx, r.Topic)
	case -2:
		listed, err = admin.ListStartOffsets(ctx, r.Topic)
	case -3:
		listed, err = admin.ListMaxTimestampOffsets(ctx, r.Topic)
	default:
		listed, err = admin.ListOffsetsAfterMilli(ctx, r.Timestamp, r.Topic)
	}
	found := listed[r.Topic][0]
	return object{"offset": found.Offset, "timestamp": found.Timestamp}, cmp.Or(err, found.Err)
}
