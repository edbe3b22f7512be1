// The cluster's nodes and shards. Rates are differences between one answer and the next.

import { bytes, count, element, fill, flagged, perSecond, table, tiles, topicLink } from "./elements.js";

/**
 * @typedef {{busy_us: number, produced_bytes: number, fetched_bytes: number, produce_counts: number[],
 *   connections: number, replicas: number, leaders: number, stored_bytes: number, memory_bytes: number}} Shard
 * @typedef {{id: number, epoch: number, address: string | null, rack: string | null, is_voter: boolean,
 *   is_live: boolean, shards: Shard[], problems: string[] | null}} ClusterNode
 * @typedef {{cluster: string, topics: number, health: import("./elements.js").Health, latency_bounds_us: number[],
 *   nodes: ClusterNode[], outages: [string, number, string][]}} Overview
 * @typedef {Record<"produced" | "fetched" | "p50" | "p99", number | null>} Figures Null is for what is not known.
 * @typedef {{at: number} & Figures} Sample
 */

const SPAN_MS = 120_000;
/** Answers that are further apart have a gap between them. */
const GAP_MS = 4500;
const [WIDTH, HEIGHT, LEFT, TOP] = [560, 150, 76, 14];

/** @type {Map<string, Shard>} */
let earlier = new Map();
let earlierAt = 0;
/** @type {Sample[]} */
let samples = [];
/** @type {Overview | undefined} */
let latest;

/** @type {(node: ClusterNode, index: number) => string} A restart starts the totals anew, and changes the epoch. */
const keyOf = (node, index) => `${node.id} ${node.epoch} ${index}`;
/** @type {(values: number[]) => number} */
const sum = (values) => values.reduce((total, value) => total + value, 0);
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

/** @type {(title: string, lines: [string, keyof Figures][], format: (value: number) => string) => HTMLElement} */
function plot(title, lines, format) {
  const highest = Math.max(1000, ...samples.flatMap((sample) => lines.map(([, field]) => sample[field] ?? 0)));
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
    const step = (/** @type {Sample} */ { at, [field]: value }, /** @type {number} */ place) =>
      value === null ? "" : `${samples[place - 1]?.[field] == null ? "M" : "L"}${x(at).toFixed(1)},${y(value).toFixed(1)}h0`;
    svg.append(shape("path", { ...colour, d: samples.map(step).join("") }));
    const last = samples.at(-1)?.[field] ?? null;
    legend.append(element("span", colour, `${label} ${last === null ? "–" : format(last)}`));
  }
  return element("div", { class: "card" }, legend, svg);
}

/** @param {Overview} data */
export function overview(data) {
  latest = data;
  return draw(data, true);
}

/** While the console's own node is silent, nothing is known of any. */
export const overviewWithoutAnswer = () =>
  latest ? draw({ ...latest, nodes: latest.nodes.map((node) => ({ ...node, shards: [], problems: null })) }, false) : [];

/** @type {(node: ClusterNode) => string} */
function stateOf({ is_live, shards, problems }) {
  if (!is_live) return "down";
  if (shards.length === 0) return "not answering";
  return problems?.length ? `unhealthy: ${problems.join("; ")}` : "live";
}

/** @type {(data: Overview, isFresh: boolean) => import("./elements.js").Content[]} */
function draw({ cluster, topics, health, latency_bounds_us: bounds, nodes, outages }, isFresh) {
  const now = performance.now();
  const seconds = (now - earlierAt) / 1000;
  const shards = nodes.flatMap((node) =>
    node.shards.map((shard, index) => {
      const before = now - earlierAt < GAP_MS ? earlier.get(keyOf(node, index)) : undefined;
      const rates = before && {
        busy: Math.min(1, (shard.busy_us - before.busy_us) / 1e6 / seconds),
        produced: (shard.produced_bytes - before.produced_bytes) / seconds,
        fetched: (shard.fetched_bytes - before.fetched_bytes) / seconds,
        counts: shard.produce_counts.map((total, bucket) => total - before.produce_counts[bucket]),
      };
      return { node, index, shard, rates };
    }),
  );
  const known = shards.flatMap((it) => it.rates ?? []);
  // A sum that lacks a node would look like a fall in traffic.
  const isWhole = known.length > 0 && known.length === shards.length && nodes.every((node) => !node.is_live || node.shards.length > 0);
  const counts = [...bounds, Infinity].map((_, bucket) => sum(known.map((it) => it.counts[bucket])));
  const hasLatency = isWhole && sum(counts) > 0;
  samples = samples.filter((sample) => now - sample.at < SPAN_MS);
  samples.push({
    at: now,
    produced: isWhole ? sum(known.map((it) => it.produced)) : null,
    fetched: isWhole ? sum(known.map((it) => it.fetched)) : null,
    p50: hasLatency ? quantile(counts, bounds, 0.5) : null,
    p99: hasLatency ? quantile(counts, bounds, 0.99) : null,
  });
  earlier = new Map(shards.map((it) => [keyOf(it.node, it.index), it.shard]));
  earlierAt = now;

  const live = nodes.filter((node) => node.is_live && node.shards.length > 0).length;
  /** @type {(label: string, value: number) => [string, string, boolean]} */
  const trouble = (label, value) => [label, isFresh ? count(value) : "?", value > 0 || !isFresh];
  return [
    tiles(
      ["Nodes live", `${isFresh ? live : "?"} of ${nodes.length}`, live < nodes.length],
      ["Topics", count(topics)],
      ["Partitions", count(health.partitions)],
      trouble("Offline", health.offline),
      trouble("Damaged", health.damaged),
      trouble("Under-replicated", health.under_replicated),
    ),
    element(
      "div",
      { class: "plots" },
      plot("Throughput", [["Produced", "produced"], ["Fetched", "fetched"]], perSecond),
      plot("Produce latency", [["p50", "p50"], ["p99", "p99"]], millis),
    ),
    element("div", {}, ...(outages.length === 0 ? [] : [
      element("h2", {}, outages.length < health.offline ? `${outages.length} of the offline partitions` : "Offline partitions"),
      table(["Topic", "Partition#", "Why"], outages.map(([topic, partition, why]) => [topicLink(topic), String(partition), flagged(why, true)]), "", 2),
    ])),
    element("h2", {}, "Nodes"),
    table(
      ["Node", "Address", "Rack", "Role", "State"],
      nodes.map((node) => {
        const state = isFresh ? stateOf(node) : "unknown";
        return [String(node.id), node.address ?? "–", node.rack ?? "–", node.is_voter ? "voter" : "broker", flagged(state, state !== "live")];
      }),
      "No node has registered.",
    ),
    element("h2", {}, "Shards"),
    table(
      ["Node", "Shard", "Busy", "Produced#", "Fetched#", "Leaders#", "Replicas#", "Connections#", "Memory#", "Stored#"],
      shards.map(({ node, index, shard, rates }) => [
        String(node.id),
        String(index),
        element("span", { class: "number" }, element("meter", { value: rates?.busy ?? 0 }), rates ? `${Math.round(100 * rates.busy)}%` : "–"),
        ...[rates?.produced, rates?.fetched].map(perSecond),
        ...[shard.leaders, shard.replicas, shard.connections].map(count),
        ...[shard.memory_bytes, shard.stored_bytes].map(bytes),
      ]),
      "No node answers.",
      2,
    ),
    element("p", { class: "quiet" }, `Cluster ${cluster}`),
  ];
}
