// Serves the harness's requests with kafkajs, which here only joins groups.

import process from "node:process";
import { createInterface } from "node:readline";
import kafkajs from "kafkajs";

const write = (message) => process.stdout.write(`${JSON.stringify(message)}\n`);
const describe = (error) => ({ code: Number.isInteger(error.code) ? error.code : null, message: String(error) });
const base64 = (bytes) => bytes?.toString("base64") ?? null;

const consumers = new Map();

async function startConsumer({ bootstrap, consumer: id, settings, topics, pattern }) {
  const emit = (event, data) => write({ consumer: id, event, data });
  const kafka = new kafkajs.Kafka({
    brokers: bootstrap.split(","),
    logLevel: kafkajs.logLevel.WARN,
    logCreator: () => (entry) => process.stderr.write(`${JSON.stringify(entry.log)}\n`),
  });
  const consumer = kafka.consumer({
    groupId: settings["group.id"],
    sessionTimeout: settings["session.timeout.ms"],
    heartbeatInterval: settings["heartbeat.interval.ms"],
    // It sends heartbeats only between fetches.
    maxWaitTimeInMs: settings["heartbeat.interval.ms"],
  });
  consumers.set(id, consumer);

  let owned = [];
  const own = (partitions) => {
    emit("revoked", owned);
    owned = partitions;
    emit("assigned", owned);
  };
  consumer.on(consumer.events.REBALANCING, () => own([]));
  consumer.on(consumer.events.STOP, () => own([]));
  consumer.on(consumer.events.GROUP_JOIN, ({ payload }) =>
    own(Object.entries(payload.memberAssignment).flatMap(([topic, indexes]) => indexes.map((at) => [topic, at]))),
  );
  consumer.on(consumer.events.CRASH, ({ payload }) => payload.restart || emit("error", describe(payload.error)));

  await consumer.connect();
  await consumer.subscribe({
    topics: topics ?? [new RegExp(pattern)],
    fromBeginning: settings["auto.offset.reset"] === "earliest",
  });
  // Not awaited: this returns only when the group has formed, which may need the next request.
  consumer
    .run({
      eachMessage: async ({ topic, partition, message }) => {
        emit("record", {
          topic,
          partition,
          offset: Number(message.offset),
          timestamp: Number(message.timestamp),
          key: base64(message.key),
          value: base64(message.value),
          headers: Object.entries(message.headers).map(([key, value]) => ({ key, value: base64(value) })),
        });
      },
    })
    .catch((error) => emit("error", describe(error)));
}

async function stopConsumer({ consumer: id }) {
  await consumers.get(id).disconnect();
  consumers.delete(id);
}

const operations = { start_consumer: startConsumer, stop_consumer: stopConsumer };

for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  try {
    await operations[request.op](request);
    write({ result: null });
  } catch (error) {
    write({ error: describe(error) });
  }
}
process.exit(0);
