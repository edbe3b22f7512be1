// The cluster's nodes and shards. Rates are differences between one answer and the next.

import { bytes, count, element, fill, flagged, quiet, table } from "./elements.js";

/**
 * @typedef {{busy_us: number, produced_bytes: number, fetched_bytes: number, produce_counts: number[],
 *   connections: number, replicas: number, leaders: number, stored_bytes: number, memory_bytes: number}} Shard
 * @typedef {{id: number, epoch: number, address: string | null, rack: string | null, is_voter: boolean,
 *   is_live: boolean, shards: Shard[]}} ClusterNode
 * @typedef {{cluster: string, topics: number, health: import("./elements.js").Health, latency_bounds_us: number[],
 *   nodes: ClusterNode[]}} Overview
 * @typedef {{at: number, produced: number, fetched: number, p50: number, p99: number}} Sample
 */

const SPAN_MS = 120_000;
const [WIDTH, HEIGHT, LEFT, TOP] = [560, 150, 76, 14];

/** @type {Map<string, Shard>} */
let earlier = new Map();
let earlierAt = 0;
/** @type {Sample[]} */
let samples = [];

/** @type {(node: ClusterNode, index: number) => string} A restart starts the totals anew, and changes the epoch. */
const keyOf = (node, index) => `${node.id} ${node.epoch} ${index}`;
/** @type {(values: number[]) => number} */
const sum = (values) => values.reduce((total, value) => total + value, 0);
/** @type {(value: number) => string} */
const perSecond = (value) => `${bytes(value)}/s`;
/** @type {(us: number) => string} */
const millis = (us) => `${Number((us / 1000).toPrecision(2))} ms`;
/** @type {(tag: string, attributes: Record<string, string | number>, ...children: (Node | string)[]) => Element} */
const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(counts: number[], bounds: number[], share: number) => number} Interpolated within its bucket. */
function quantile(counts, bounds, share) {
  let left = share * sum(counts);
  for (const [bucket, bound] of bounds.entries()) {
    const lower = bounds[bucket - 1] ?? 0;
    if (left <= counts[bucket]) return left && lower + ((bound - lower) * left) / counts[bucket];
    left -= counts[bucket];
  }
  return bounds[bounds.length - 1];
}

/** @type {(title: string, lines: [string, keyof Sample][], format: (value: number) => string) => HTMLElement} */
function plot(title, lines, format) {
  const highest = Math.max(1000, ...samples.flatMap((sample) => lines.map(([, field]) => sample[field])));
  const step = 10 ** Math.floor(Math.log10(highest));
  const top = Math.ceil(highest / step) * step;
  /** @type {(value: number) => number} */
  const y = (value) => TOP + (HEIGHT - TOP) * (1 - value / top);
  /** @type {(at: number) => number} */
  const x = (at) => WIDTH - ((WIDTH - LEFT) * (earlierAt - at)) / SPAN_MS;
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT + 20}`, role: "img", "aria-label": title });
  for (const value of [0, top / 2, top]) {
    svg.append(shape("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }));
    svg.append(shape("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)));
  }
  svg.append(shape("text", { x: LEFT, y: HEIGHT + 17 }, "2 minutes ago"));
  svg.append(shape("text", { x: WIDTH, y: HEIGHT + 17, "text-anchor": "end" }, "now"));
  const legend = element("div", { class: "legend" }, element("strong", {}, title));
  for (const [index, [label, field]] of lines.entries()) {
    const colour = { class: index === 0 ? "first" : "second" };
    svg.append(shape("polyline", { ...colour, points: samples.map((it) => `${x(it.at)},${y(it[field])}`).join(" ") }));
    legend.append(element("span", colour, `${label} ${format(samples.at(-1)?.[field] ?? 0)}`));
  }
  return element("div", { class: "card" }, legend, svg);
}

/** @param {Overview} data */
export function overview({ cluster, topics, health, latency_bounds_us: bounds, nodes }) {
  const now = performance.now();
  const seconds = (now - earlierAt) / 1000;
  const shards = nodes.flatMap((node) =>
    node.shards.map((shard, index) => {
      const before = earlier.get(keyOf(node, index)) ?? shard;
      return {
        node,
        index,
        shard,
        busy: Math.min(1, (shard.busy_us - before.busy_us) / 1e6 / seconds),
        produced: (shard.produced_bytes - before.produced_bytes) / seconds,
        fetched: (shard.fetched_bytes - before.fetched_bytes) / seconds,
        counts: shard.produce_counts.map((total, bucket) => total - before.produce_counts[bucket]),
      };
    }),
  );
  if (earlier.size > 0) {
    const counts = [...bounds, Infinity].map((_, bucket) => sum(shards.map((it) => it.counts[bucket])));
    samples = samples.filter((sample) => now - sample.at < SPAN_MS);
    samples.push({
      at: now,
      produced: sum(shards.map((it) => it.produced)),
      fetched: sum(shards.map((it) => it.fetched)),
      p50: quantile(counts, bounds, 0.5),
      p99: quantile(counts, bounds, 0.99),
    });
  }
  earlier = new Map(shards.map((it) => [keyOf(it.node, it.index), it.shard]));
  earlierAt = now;

  /** @type {(label: string, figure: string, isBad: boolean) => HTMLElement} */
  const tile = (label, figure, isBad) =>
    element("div", { class: "card" }, quiet(label), element("strong", {}, flagged(figure, isBad)));
  const live = nodes.filter((node) => node.is_live).length;
  return [
    element(
      "div",
      { class: "tiles" },
      tile("Nodes live", `${live} of ${nodes.length}`, live < nodes.length),
      tile("Topics", count(topics), false),
      tile("Partitions", count(health.partitions), false),
      tile("Under-replicated", count(health.under_replicated), health.under_replicated > 0),
      tile("Without a leader", count(health.leaderless), health.leaderless > 0),
    ),
    element(
      "div",
      { class: "plots" },
      plot("Throughput", [["Produced", "produced"], ["Fetched", "fetched"]], perSecond),
      plot("Produce latency", [["p50", "p50"], ["p99", "p99"]], millis),
    ),
    element("h2", {}, "Nodes"),
    table(
      ["Node", "Address", "Rack", "Role", "State"],
      nodes.map((node) => {
        const state = !node.is_live ? "down" : node.shards.length === 0 ? "not answering" : "live";
        return [String(node.id), node.address ?? "–", node.rack ?? "–", node.is_voter ? "voter" : "broker", flagged(state, state !== "live")];
      }),
      "No node has registered.",
    ),
    element("h2", {}, "Shards"),
    table(
      ["Node", "Shard", "Busy", "Produced#", "Fetched#", "Leaders#", "Replicas#", "Connections#", "Memory#", "Stored#"],
      shards.map(({ node, index, shard, busy, produced, fetched }) => [
        String(node.id),
        String(index),
        element("span", { class: "number" }, element("meter", { value: busy }), `${Math.round(100 * busy)}%`),
        ...[produced, fetched].map(perSecond),
        ...[shard.leaders, shard.replicas, shard.connections].map(count),
        ...[shard.memory_bytes, shard.stored_bytes].map(bytes),
      ]),
      "No node answers.",
    ),
    element("p", { class: "quiet" }, `Cluster ${cluster}`),
  ];
}
