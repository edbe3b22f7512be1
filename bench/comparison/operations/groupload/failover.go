package main

import (
	"context"
	"flag"
	"slices"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

var (
	victimNode = flag.Int("node", 0, "for failover: the node that fails, which is not the bootstrap")
	victimPid  = flag.Int("pid", 0, "for failover: its process")
	freezes    = flag.Bool("freeze", false, "for failover: SIGSTOP, not SIGKILL")
)

// The partitions that the victim leads, or that have no leader.
func orphans(ctx context.Context, survivor *kgo.Broker) []int32 {
	request := kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: topic}}}
	response, err := request.RequestWith(ctx, survivor)
	check(err)
	var found []int32
	for _, partition := range response.Topics[0].Partitions {
		if slices.Contains([]int32{-1, int32(*victimNode)}, partition.Leader) {
			found = append(found, partition.Partition)
		}
	}
	return found
}

// Seconds from the signal until every partition that the victim led has acknowledged a write.
func failover(ctx context.Context) float64 {
	client, err := kgo.NewClient(kgo.SeedBrokers(*bootstrap), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	check(err)
	survivor := client.SeedBrokers()[0]
	var records []*kgo.Record
	for _, partition := range orphans(ctx, survivor) {
		records = append(records, &kgo.Record{Topic: *topic, Partition: partition, Value: []byte("after")})
	}
	started := time.Now()
	check(syscall.Kill(*victimPid, map[bool]syscall.Signal{true: syscall.SIGSTOP, false: syscall.SIGKILL}[*freezes]))
	for len(orphans(ctx, survivor)) > 0 {
		time.Sleep(50 * time.Millisecond)
	}
	check(client.ProduceSync(ctx, records...).FirstErr())
	return time.Since(started).Seconds()
}
