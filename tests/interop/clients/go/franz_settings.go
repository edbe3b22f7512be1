package main

import (
	"fmt"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// newFranzClient translates the request's settings, which go by the Java client's names.
func newFranzClient(r request, options ...kgo.Opt) (*kgo.Client, error) {
	options = append(options,
		kgo.SeedBrokers(r.seeds()...),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)))
	security, err := franzSecurity(r.Settings)
	if err != nil {
		return nil, err
	}
	options = append(options, security...)
	for name, value := range r.Settings {
		translated := franzOptions(name, value)
		if translated == nil && !isSecuritySetting(name) {
			return nil, fmt.Errorf("no franz-go option for %s=%v", name, value)
		}
		options = append(options, translated...)
	}
	return kgo.NewClient(options...)
}

func milliseconds(value any) time.Duration {
	return time.Duration(value.(float64)) * time.Millisecond
}

var franzChoices = map[string][]kgo.Opt{
	"acks=0":                        {kgo.RequiredAcks(kgo.NoAck()), kgo.DisableIdempotentWrite()},
	"acks=1":                        {kgo.RequiredAcks(kgo.LeaderAck()), kgo.DisableIdempotentWrite()},
	"acks=all":                      {kgo.RequiredAcks(kgo.AllISRAcks())},
	"enable.idempotence=true":       {kgo.StopProducerOnDataLossDetected()},
	"allow.auto.create.topics=true": {kgo.AllowAutoTopicCreation()},
	"compression.type=none":         {kgo.ProducerBatchCompression(kgo.NoCompression())},
	"compression.type=gzip":         {kgo.ProducerBatchCompression(kgo.GzipCompression())},
	"compression.type=snappy":       {kgo.ProducerBatchCompression(kgo.SnappyCompression())},
	"compression.type=lz4":          {kgo.ProducerBatchCompression(kgo.Lz4Compression())},
	"compression.type=zstd":         {kgo.ProducerBatchCompression(kgo.ZstdCompression())},
	"group.protocol=consumer":       {kgo.ServerSideBalancer()},
	"auto.offset.reset=none":        {kgo.ConsumeResetOffset(kgo.NoResetOffset())},
	"auto.offset.reset=earliest":    {kgo.ConsumeResetOffset(kgo.NewOffset().AtStart())},
}

func franzOptions(name string, value any) []kgo.Opt {
	number, _ := value.(float64)
	switch name {
	case "linger.ms":
		return []kgo.Opt{kgo.ProducerLinger(milliseconds(value))}
	case "max.request.size":
		return []kgo.Opt{kgo.ProducerBatchMaxBytes(int32(number))}
	case "fetch.max.wait.ms":
		return []kgo.Opt{kgo.FetchMaxWait(milliseconds(value))}
	case "fetch.max.bytes":
		return []kgo.Opt{kgo.FetchMaxBytes(int32(number))}
	case "max.partition.fetch.bytes":
		return []kgo.Opt{kgo.FetchMaxPartitionBytes(int32(number))}
	case "group.id":
		return []kgo.Opt{kgo.ConsumerGroup(value.(string))}
	case "group.instance.id":
		return []kgo.Opt{kgo.InstanceID(value.(string))}
	case "session.timeout.ms":
		return []kgo.Opt{kgo.SessionTimeout(milliseconds(value))}
	case "heartbeat.interval.ms":
		return []kgo.Opt{kgo.HeartbeatInterval(milliseconds(value))}
	case "auto.commit.interval.ms":
		return []kgo.Opt{kgo.AutoCommitInterval(milliseconds(value))}
	case "metadata.max.age.ms":
		return []kgo.Opt{kgo.MetadataMinAge(milliseconds(value)), kgo.MetadataMaxAge(milliseconds(value))}
	}
	return franzChoices[fmt.Sprintf("%s=%v", name, value)]
}
