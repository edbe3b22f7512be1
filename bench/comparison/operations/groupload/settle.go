package main

import (
	"context"
	"log"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// What the members say that they own.
type ledger struct {
	sync.Mutex
	shares  []map[int32]bool
	settled chan struct{}
}

func (l *ledger) callback(member int, owns bool) func(context.Context, *kgo.Client, map[string][]int32) {
	return func(_ context.Context, _ *kgo.Client, changed map[string][]int32) {
		l.Lock()
		defer l.Unlock()
		for _, partition := range changed[*topic] {
			if owns {
				l.shares[member][partition] = true
			} else {
				delete(l.shares[member], partition)
			}
		}
		if l.isSettled() {
			select {
			case l.settled <- struct{}{}:
			default:
			}
		}
	}
}

// Every member has an equal share, and every partition an owner.
func (l *ledger) isSettled() bool {
	for _, share := range l.shares {
		if len(share) != *partitions / *clients {
			return false
		}
	}
	owned := map[int32]bool{}
	for _, share := range l.shares {
		for partition := range share {
			owned[partition] = true
		}
	}
	return len(owned) == *partitions
}

// The seconds from starting all members at once until they have settled.
func settle(ctx context.Context) float64 {
	owners := ledger{settled: make(chan struct{}, 1)}
	for range *clients {
		owners.shares = append(owners.shares, map[int32]bool{})
	}
	var members []*kgo.Client
	started := time.Now()
	for member := range *clients {
		options := []kgo.Opt{
			kgo.SeedBrokers(*bootstrap),
			kgo.ConsumerGroup(*group),
			kgo.ConsumeTopics(*topic),
			kgo.OnPartitionsAssigned(owners.callback(member, true)),
			kgo.OnPartitionsRevoked(owners.callback(member, false)),
			kgo.OnPartitionsLost(owners.callback(member, false)),
		}
		if *protocol == "consumer" {
			options = append(options, kgo.ServerSideBalancer())
		}
		client, err := kgo.NewClient(options...)
		check(err)
		members = append(members, client)
	}
	select {
	case <-owners.settled:
	case <-ctx.Done():
		log.Fatal("the group did not settle")
	}
	seconds := time.Since(started).Seconds()

	checkProtocol(ctx, members[0])
	var leaving sync.WaitGroup
	for _, client := range members {
		leaving.Go(client.Close)
	}
	leaving.Wait()
	return seconds
}

// franz-go falls back to the classic protocol without a word.
func checkProtocol(ctx context.Context, client *kgo.Client) {
	request := kmsg.ListGroupsRequest{TypesFilter: []string{*protocol}}
	response, err := request.RequestWith(ctx, client)
	check(err)
	for _, listed := range response.Groups {
		if listed.Group == *group {
			return
		}
	}
	log.Fatalf("the group does not use the %s protocol", *protocol)
}
