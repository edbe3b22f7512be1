package main

import (
	"cmp"
	"context"
	"slices"

	"github.com/twmb/franz-go/pkg/kadm"
)

func listGroups(ctx context.Context, admin *kadm.Client, _ request) (any, error) {
	listed, err := admin.ListGroups(ctx)
	states := object{}
	for name, group := range listed {
		states[name] = group.State
	}
	return states, err
}

func describeGroup(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	members := []object{}
	add := func(instance *string, assigned kadm.TopicsSet) {
		partitions := []int32{}
		assigned.Each(func(_ string, partition int32) { partitions = append(partitions, partition) })
		slices.Sort(partitions)
		members = append(members, object{"instance": instance, "partitions": partitions})
	}

	modern, err := admin.DescribeConsumerGroups(ctx, r.Group)
	if err != nil {
		return nil, err
	}
	if group := modern[r.Group]; group.Err == nil {
		for _, member := range group.Members {
			add(member.InstanceID, member.Assignment)
		}
		return object{"state": group.State, "type": "consumer", "members": members}, nil
	}

	classic, err := admin.DescribeGroups(ctx, r.Group)
	group := classic[r.Group]
	for _, member := range group.Members {
		alone := kadm.DescribedGroup{Members: []kadm.DescribedGroupMember{member}}
		add(member.InstanceID, alone.AssignedPartitions())
	}
	return object{"state": group.State, "type": "classic", "members": members}, cmp.Or(err, group.Err)
}

func deleteGroup(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	deleted, err := admin.DeleteGroups(ctx, r.Group)
	return nil, cmp.Or(err, deleted.Error())
}

func committed(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	fetched, err := admin.FetchOffsets(ctx, r.Group)
	offsets := map[int32]int64{}
	for partition, each := range fetched[r.Topic] {
		offsets[partition] = each.At
	}
	return offsets, cmp.Or(err, fetched.Error())
}

func commit(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	var offsets kadm.Offsets
	for partition, offset := range r.Offsets {
		offsets.AddOffset(r.Topic, partition, offset, -1)
	}
	stored, err := admin.CommitOffsets(ctx, r.Group, offsets)
	return nil, cmp.Or(err, stored.Error())
}

func deleteOffset(ctx context.Context, admin *kadm.Client, r request) (any, error) {
	deleted, err := admin.DeleteOffsets(ctx, r.Group, kadm.TopicsSet{r.Topic: {0: {}}})
	return nil, cmp.Or(err, deleted.Error())
}
