// Confluent's serializers for Go. harness/schemas.py describes the job.
package main

import (
	"encoding/hex"
	"encoding/json"
	"log"
	"os"
	"strings"

	"github.com/confluentinc/confluent-kafka-go/v2/schemaregistry"
	"github.com/confluentinc/confluent-kafka-go/v2/schemaregistry/serde"
	"github.com/confluentinc/confluent-kafka-go/v2/schemaregistry/serde/avrov2"
	"github.com/confluentinc/confluent-kafka-go/v2/schemaregistry/serde/jsonschema"
	"github.com/confluentinc/confluent-kafka-go/v2/schemaregistry/serde/protobuf"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
)

type job struct {
	URLs, Topic, Format, Schema string
	Value                       json.RawMessage
	Stored                      []string
}

type order struct {
	ID   int    `avro:"id" json:"id"`
	Note string `avro:"note" json:"note,omitempty"`
}

// A codec serializes the job's value, and deserializes any record into what prints as JSON.
type codec func(job, schemaregistry.Client) (written []byte, read func([]byte) any)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func withStruct(job job, client schemaregistry.Client, writer serde.Serializer, reader serde.Deserializer) ([]byte, func([]byte) any) {
	schema := schemaregistry.SchemaInfo{SchemaType: strings.ToUpper(job.Format), Schema: job.Schema}
	must(client.Register(job.Topic+"-value", schema, false))
	var value order
	check(json.Unmarshal(job.Value, &value))
	return must(writer.Serialize(job.Topic, &value)), func(record []byte) any {
		var found order
		check(reader.DeserializeInto(job.Topic, record, &found))
		return found
	}
}

func withAvro(job job, client schemaregistry.Client) ([]byte, func([]byte) any) {
	settings := avrov2.NewSerializerConfig()
	settings.AutoRegisterSchemas, settings.UseLatestVersion = false, true
	reader := must(avrov2.NewDeserializer(client, serde.ValueSerde, avrov2.NewDeserializerConfig()))
	return withStruct(job, client, must(avrov2.NewSerializer(client, serde.ValueSerde, settings)), reader)
}

func withJSON(job job, client schemaregistry.Client) ([]byte, func([]byte) any) {
	settings := jsonschema.NewSerializerConfig()
	settings.AutoRegisterSchemas, settings.UseLatestVersion, settings.EnableValidation = false, true, true
	reader := must(jsonschema.NewDeserializer(client, serde.ValueSerde, jsonschema.NewDeserializerConfig()))
	return withStruct(job, client, must(jsonschema.NewSerializer(client, serde.ValueSerde, settings)), reader)
}

func withProtobuf(job job, client schemaregistry.Client) ([]byte, func([]byte) any) {
	var file descriptorpb.FileDescriptorProto
	check(protojson.Unmarshal([]byte(job.Schema), &file))
	kind := must(protodesc.NewFile(&file, protoregistry.GlobalFiles)).Messages().ByName("Order")
	value := dynamicpb.NewMessage(kind)
	check(protojson.Unmarshal(job.Value, value))
	writer := must(protobuf.NewSerializer(client, serde.ValueSerde, protobuf.NewSerializerConfig()))
	reader := must(protobuf.NewDeserializer(client, serde.ValueSerde, protobuf.NewDeserializerConfig()))
	return must(writer.Serialize(job.Topic, value)), func(record []byte) any {
		found := dynamicpb.NewMessage(kind)
		check(reader.DeserializeInto(job.Topic, record, found))
		return json.RawMessage(must(protojson.Marshal(found)))
	}
}

func main() {
	var job job
	check(json.NewDecoder(os.Stdin).Decode(&job))
	client := must(schemaregistry.NewClient(schemaregistry.NewConfig(job.URLs)))
	written, read := map[string]codec{"avro": withAvro, "json": withJSON, "protobuf": withProtobuf}[job.Format](job, client)
	var values []any
	for _, each := range append(job.Stored, hex.EncodeToString(written)) {
		values = append(values, read(must(hex.DecodeString(each))))
	}
	check(json.NewEncoder(os.Stdout).Encode(map[string]any{"written": hex.EncodeToString(written), "read": values}))
}
