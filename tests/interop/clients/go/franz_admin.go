package main

import (
	"cmp"
	"context"
	"fmt"
	"strconv"

	"github.com/twmb/franz-go/pkg/kadm"
)

var adminOperations = map[string]func(context.Context, *kadm.Client, request) (any, error){
	"create_topic":     createTopic,
	"list_topics":      listTopics,
	"list_offset":      listOffset,
	"describe_topic":   describeTopic,
	"grow_topic":       growTopic,
	"delete_topic":     deleteTopic,
	"delete_records":   deleteRecords,
	"describe_cluster": describeCluster,
	"partition_sizes":  partitionSizes,
	"describe_acls":    describeACLs,
	"describe_configs": describeConfigs,
	"alter_configs":    alterConfigs,
	"list_groups":      listGroups,
	"describe_group":   describeGroup,
	"delete_group":     deleteGroup,
	"committed":        committed,
	"commit":           commit,
	"delete_offset":    deleteOffset,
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

func describeTopic(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	topics, err := admin.ListTopics(ctx, r.Topic)
	partitions := []object{}
	for _, each := range topics[r.Topic].Partitions.Sorted() {
		partitions = append(partitions, object{"leader": each.Leader, "replicas": each.Replicas, "isr": each.ISR})
	}
	return partitions, cmp.Or(err, topics.Error())
}

func growTopic(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	grow := admin.UpdatePartitions
	if r.ValidateOnly {
		grow = admin.ValidateUpdatePartitions
	}
	grown, err := grow(ctx, int(r.Partitions), r.Topic)
	return nil, cmp.Or(err, grown.Error())
}

func deleteTopic(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	deleted, err := admin.DeleteTopics(ctx, r.Topic)
	return nil, cmp.Or(err, deleted.Error())
}

func deleteRecords(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	deleted, err := admin.DeleteRecords(ctx, kadm.OffsetsList{{Topic: r.Topic, At: r.Offset}}.Offsets())
	return deleted[r.Topic][0].LowWatermark, cmp.Or(err, deleted.Error())
}

func describeCluster(ctx context.Context, admin *kadm.Client, _ request) (any, error) {
	cluster, err := admin.BrokerMetadata(ctx)
	brokers := []string{}
	for _, each := range cluster.Brokers {
		brokers = append(brokers, fmt.Sprint(each.Host, ":", each.Port))
	}
	return object{"id": cluster.Cluster, "brokers": brokers}, err
}

func partitionSizes(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	described, err := admin.DescribeAllLogDirs(ctx, nil)
	sizes := map[int32]int64{}
	described.Each(func(directory kadm.DescribedLogDir) {
		for index, partition := range directory.Topics[r.Topic] {
			sizes[index] = partition.Size
		}
	})
	return sizes, err
}

func describeACLs(ctx context.Context, admin *kadm.Client, _ request) (any, error) {
	anything := kadm.NewACLs().AnyResource().ResourcePatternType(kadm.ACLPatternAny).Operations().Allow().AllowHosts()
	described, err := admin.DescribeACLs(ctx, anything)
	if err != nil {
		return nil, err
	}
	return len(described[0].Described), described[0].Err
}

// brokerID is empty for the settings that all brokers share.
func brokerID(r request) []int32 {
	if id, err := strconv.Atoi(r.Resource); err == nil {
		return []int32{int32(id)}
	}
	return nil
}

func describeConfigs(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	var described kadm.ResourceConfigs
	var err error
	if r.Kind == "broker" {
		described, err = admin.DescribeBrokerConfigs(ctx, brokerID(r)...)
	} else {
		described, err = admin.DescribeTopicConfigs(ctx, r.Resource)
	}
	if err != nil {
		return nil, err
	}
	entries := object{}
	for _, each := range described[0].Configs {
		entries[each.Key] = []any{each.Value, int(each.Source)}
	}
	return entries, described[0].Err
}

func alterConfigs(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	how := map[string]kadm.IncrementalOp{
		"set": kadm.SetConfig, "delete": kadm.DeleteConfig, "append": kadm.AppendConfig, "subtract": kadm.SubtractConfig,
	}[r.How]
	var changes []kadm.AlterConfig
	for name, value := range r.Configs {
		changes = append(changes, kadm.AlterConfig{Op: how, Name: name, Value: value})
	}
	var altered kadm.AlterConfigsResponses
	var err error
	switch {
	case r.Kind == "broker":
		altered, err = admin.AlterBrokerConfigs(ctx, changes, brokerID(r)...)
	case r.ValidateOnly:
		altered, err = admin.ValidateAlterTopicConfigs(ctx, changes, r.Resource)
	default:
		altered, err = admin.AlterTopicConfigs(ctx, changes, r.Resource)
	}
	if err != nil {
		return nil, err
	}
	return nil, explained(altered[0].Err, altered[0].ErrMessage)
}
