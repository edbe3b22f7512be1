// Serves the harness's requests with a Go client.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
)

// request has the arguments of every operation.
type request struct {
	Op, Bootstrap, Topic, Consumer string
	Settings                       settings
	Records                        []record
	Offsets                        map[int32]int64
	Partitions                     int32
	Replicas                       int16
	Configs                        map[string]*string
	ValidateOnly                   bool `json:"validate_only"`
	Timestamp, Offset              int64
	Group, Pattern, Assignor       string
	Topics                         []string
	Kind, Resource, How            string
	Producer, Step, Source         string
	Count                          int
	Commit                         bool
}

type settings map[string]any

type object map[string]any

type record struct {
	Topic         string   `json:"topic"`
	Partition     int32    `json:"partition"`
	Offset        int64    `json:"offset"`
	Timestamp     int64    `json:"timestamp"`
	LogAppendTime bool     `json:"log_append_time"`
	Key           []byte   `json:"key"`
	Value         []byte   `json:"value"`
	Headers       []header `json:"headers"`
}

type header struct {
	Key   string `json:"key"`
	Value []byte `json:"value"`
}

var writing sync.Mutex

func write(message object) {
	writing.Lock()
	defer writing.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(message); err != nil {
		log.Fatal(err)
	}
}

func (r request) seeds() []string {
	return strings.Split(r.Bootstrap, ",")
}

func (r request) emit(event string, data any) {
	write(object{"consumer": r.Consumer, "event": event, "data": data})
}

func (r request) emitPartitions(event string, topics map[string][]int32) {
	pairs := [][]any{}
	for topic, partitions := range topics {
		for _, partition := range partitions {
			pairs = append(pairs, []any{topic, partition})
		}
	}
	r.emit(event, pairs)
}

func describe(err error) object {
	if known, ok := errors.AsType[*kerr.Error](err); ok {
		return object{"code": known.Code, "message": err.Error()}
	}
	return object{"code": nil, "message": err.Error()}
}

type driver struct {
	// consume polls until its context ends.
	consume  func(context.Context, request) error
	producer *producer
	stoppers map[string]func()
}

func (d *driver) perform(r request) (result any, err error) {
	switch r.Op {
	case "open_producer":
		d.producer, err = openProducer(r)
	case "send":
		d.producer.send(r.Topic, r.Records)
	case "close_producer":
		return d.producer.close()
	case "transact":
		return transact(r)
	case "start_consumer":
		d.startConsumer(r)
	case "stop_consumer":
		d.stoppers[r.Consumer]()
		delete(d.stoppers, r.Consumer)
	default:
		return administer(r)
	}
	return nil, err
}

func (d *driver) startConsumer(r request) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := d.consume(ctx, r); err != nil {
			r.emit("error", describe(err))
		}
	})
	d.stoppers[r.Consumer] = func() {
		cancel()
		running.Wait()
	}
}

func main() {
	consumers := map[string]func(context.Context, request) error{
		"franz-go": consumeWithFranz,
		"kafka-go": consumeWithKafkaGo,
		"sarama":   consumeWithSarama,
	}
	d := driver{consume: consumers[os.Args[1]], stoppers: map[string]func(){}}
	input := json.NewDecoder(os.Stdin)
	input.DisallowUnknownFields()
	for {
		r := request{Partitions: -1, Replicas: -1}
		if err := input.Decode(&r); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		if result, err := d.perform(r); err != nil {
			write(object{"error": describe(err)})
		} else {
			write(object{"result": result})
		}
	}
}
