// Confluent's serializers for JavaScript. harness/schemas.py describes the job.

import { Buffer } from "node:buffer";
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { stdout } from "node:process";

// The serializers are CommonJS, and must share their copy of the Protobuf library.
const require = createRequire(import.meta.url);
const { create, createFileRegistry, createMutableRegistry, fromJsonString } = require("@bufbuild/protobuf");
const { FileDescriptorProtoSchema, file_google_protobuf_timestamp: timestampFile } = require("@bufbuild/protobuf/wkt");
const confluent = require("@confluentinc/schemaregistry");

const job = JSON.parse(readFileSync(0, "utf8"));
const client = new confluent.SchemaRegistryClient({ baseURLs: job.urls.split(",") });
const kind = { avro: "Avro", json: "Json", protobuf: "Protobuf" }[job.format];
let [value, settings] = [job.value, { useLatestVersion: true }];
if (job.format === "protobuf") {
  const files = createFileRegistry(fromJsonString(FileDescriptorProtoSchema, job.schema), () => timestampFile);
  value = create(files.getMessage("shop.Order"), value);
  settings = { autoRegisterSchemas: true, registry: createMutableRegistry(files) };
} else {
  await client.register(`${job.topic}-value`, { schemaType: job.format.toUpperCase(), schema: job.schema });
}
const written = await new confluent[`${kind}Serializer`](client, confluent.SerdeType.VALUE, settings).serialize(job.topic, value);
const deserializer = new confluent[`${kind}Deserializer`](client, confluent.SerdeType.VALUE, {});
const read = [];
for (const each of [...job.stored.map((it) => Buffer.from(it, "hex")), written]) {
  read.push(await deserializer.deserialize(job.topic, each));
}
stdout.write(JSON.stringify({ written: written.toString("hex"), read }));
