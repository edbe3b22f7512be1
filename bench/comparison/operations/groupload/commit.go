package main

import (
	"context"
	"fmt"
	"log"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
)

// One group's client. It commits from outside the group, and waits for each answer.
type committer struct {
	client  *kgo.Client
	request kmsg.OffsetCommitRequest
	offset  int64
}

func newCommitter(id string) *committer {
	// Later versions name topics by id.
	client, err := kgo.NewClient(kgo.SeedBrokers(*bootstrap), kgo.MaxVersions(kversion.V4_0_0()))
	check(err)
	request := kmsg.NewOffsetCommitRequest()
	request.Group, request.Topics = id, []kmsg.OffsetCommitRequestTopic{{Topic: *topic}}
	for index := range int32(*partitions) {
		partition := kmsg.OffsetCommitRequestTopicPartition{Partition: index, LeaderEpoch: -1}
		request.Topics[0].Partitions = append(request.Topics[0].Partitions, partition)
	}
	return &committer{client: client, request: request}
}

func (c *committer) commit(ctx context.Context) {
	c.offset++
	for index := range c.request.Topics[0].Partitions {
		c.request.Topics[0].Partitions[index].Offset = c.offset
	}
	response, err := c.request.RequestWith(ctx, c.client)
	check(err)
	for _, partition := range response.Topics[0].Partitions {
		check(kerr.ErrorForCode(partition.ErrorCode))
	}
}

func (c *committer) checkStored(ctx context.Context) {
	request := kmsg.OffsetFetchRequest{Group: c.request.Group}
	response, err := request.RequestWith(ctx, c.client)
	check(err)
	if len(response.Topics) != 1 || response.Topics[0].Partitions[0].Offset != c.offset {
		log.Fatalf("%s committed offset %d, but has %+v", c.request.Group, c.offset, response)
	}
}

// Commit requests per second, from all groups together.
func commit(ctx context.Context) float64 {
	var committers []*committer
	for index := range *clients {
		committers = append(committers, newCommitter(fmt.Sprint(*group, "-", index)))
		committers[index].commit(ctx)
	}
	var count atomic.Int64
	var running sync.WaitGroup
	started := time.Now()
	for _, each := range committers {
		running.Go(func() {
			for time.Since(started) < *duration {
				each.commit(ctx)
				count.Add(1)
			}
		})
	}
	running.Wait()
	rate := float64(count.Load()) / time.Since(started).Seconds()
	for _, each := range committers {
		each.checkStored(ctx)
	}
	return rate
}
