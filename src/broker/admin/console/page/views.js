// Topics, groups, queues, schemas, storage and mirrors. Each function turns the broker's answer into a page's content.

import { bytes, count, duration, element, flagged, indented, link, pager, perSecond, quiet, table, tiles, time, topicLink, warning } from "./elements.js";

/**
 * @template Row, More
 * @typedef {(data: {rows: Row[], place: import("./elements.js").Place} & More, parameters: Record<string, string>)
 *   => import("./elements.js").Content[]} View
 */
/**
 * @typedef {{compact: boolean, delete: boolean, retention_ms: number | null, retention_bytes: number | null, is_tiered: boolean}} Cleanup
 * @typedef {{name: string, replicas: number, cleanup: Cleanup | null, health: import("./elements.js").Health, bytes: number | null,
 *   tiered_bytes: number | null, rates: [number, number] | null}} Topic
 */
/** @typedef {Record<"depth" | "in_flight" | "retrying" | "dying" | "dead", number | null> | null} Counts */

const QUEUE_HEADINGS = ["Depth#", "In flight#", "Retrying#", "Letters waiting#", "Dead#"];

/** @type {(name: string, partition: number, offset: string | null) => HTMLElement} */
const offsetLink = (name, partition, offset) =>
  offset === null ? quiet("–") : link(count(offset), "records", { name, partition: String(partition), offset });
/** @type {(it: Counts) => string[]} */
const queueCells = (it) => [it?.depth, it?.in_flight, it?.retrying, it?.dying, it?.dead].map(count);

/** @type {(place: import("./elements.js").Place) => HTMLElement} */
const silence = ({ silent_nodes: nodes = [] }) =>
  element("div", {}, nodes.length === 0 ? "" : warning(`Groups may be missing, since there is no list from node ${nodes.join(", ")}.`));

/** @param {Cleanup | null} cleanup */
function policy(cleanup) {
  if (cleanup === null) return "–";
  const { retention_ms: ms, retention_bytes: size } = cleanup;
  const limits = [ms === null ? [] : `after ${duration(ms)}`, size === null ? [] : `past ${bytes(size)} a partition`].flat();
  const deletion = cleanup.delete ? `delete ${limits.join(" or ") || "never"}` : [];
  return [cleanup.compact ? "compact" : [], deletion, cleanup.is_tiered ? "tiered" : []].flat().join(", ") || "keep all";
}

/** @param {import("./elements.js").Health} health */
function trouble({ offline, damaged, under_replicated }) {
  const all = Object.entries({ offline, damaged, "under-replicated": under_replicated }).filter(([, number]) => number > 0);
  return flagged(all.map(([what, number]) => `${count(number)} ${what}`).join(", ") || "healthy", all.length > 0);
}

/** @type {View<Topic, {}>} */
export const topics = ({ rows, place }, parameters) => [
  table(
    ["Topic", "Cleanup", "Partitions#", "Replicas#", "Size#", "Produced#", "Fetched#", "Health"],
    rows.map((it) => [
      topicLink(it.name),
      policy(it.cleanup),
      count(it.health.partitions),
      count(it.replicas),
      bytes(it.bytes),
      perSecond(it.rates?.[0]),
      perSecond(it.rates?.[1]),
      trouble(it.health),
    ]),
    "No topics to show.",
  ),
  pager("topics", parameters, place),
];

/**
 * @type {View<{partition: number, leader: number | null, replicas: number[], in_sync: number[], damaged: number[], outage: string | null,
 *   bytes: number | null, start: string | null, end: string | null}, {summary: Topic, settings: [string, string, string][]}>}
 */
export const topic = ({ rows, place, summary, settings }, parameters) => [
  element("p", { class: "pager" }, link("Find records", "search", { name: parameters.name }), quiet(`Cleanup: ${policy(summary.cleanup)}`), trouble(summary.health)),
  tiles(
    ["Size on the leaders' disks", bytes(summary.bytes)],
    ["In the tier", bytes(summary.tiered_bytes)],
    ["Produced", perSecond(summary.rates?.[0])],
    ["Fetched", perSecond(summary.rates?.[1])],
  ),
  table(
    ["Partition", "Leader", "Replicas", "In sync", "Size#", "Start#", "End#", "Records"],
    rows.map((it) => [
      String(it.partition),
      flagged(String(it.leader ?? "none"), it.outage !== null),
      flagged(it.replicas.map((node) => (it.damaged.includes(node) ? `${node} (damaged)` : node)).join(", "), it.damaged.length > 0),
      flagged(it.in_sync.join(", "), it.in_sync.length < it.replicas.length),
      bytes(it.bytes),
      offsetLink(parameters.name, it.partition, it.start),
      count(it.end),
      it.outage === null ? link("Latest records", "records", { name: parameters.name, partition: String(it.partition) }) : flagged(`Offline: ${it.outage}`, true),
    ]),
    "It has no partitions.",
  ),
  pager("topic", parameters, place),
  element("h2", {}, "Settings in force"),
  table(["Name", "Value", "From"], settings.map(([name, value, origin]) => [name, element("code", {}, value), origin === "default" ? quiet(origin) : origin]), "None to show."),
];

/** @type {View<{name: string, type: string, state: string, lag: number | null, uncommitted: number | null}, {}>} */
export const groups = ({ rows, place }, parameters) => [
  silence(place),
  table(
    ["Group", "Protocol", "State", "Lag#", "Partitions with no commit#"],
    rows.map((it) => [link(it.name, "group", { name: it.name }), it.type, it.state, count(it.lag), count(it.uncommitted)]),
    "No consumer groups to show.",
  ),
  pager("groups", parameters, place),
];

/**
 * @type {View<{topic: string, partition: number, owner: [string, string] | null, committed: string | null, records: number | null,
 *   end: string | null, lag: number | null}, {state: string, member_count: number,
 *   members: {id: string, instance_id: string | null, client_id: string, host: string, partitions: number}[]}>}
 */
export const group = ({ rows, place, state, members, member_count }, parameters) => [
  tiles(["State", state], ["Members", count(member_count)]),
  table(
    ["Topic", "Partition#", "Owner", "Committed#", "End#", "Lag#"],
    rows.map((it) => [
      topicLink(it.topic),
      String(it.partition),
      it.owner === null ? quiet("nobody") : element("span", {}, `${it.owner[0]} `, quiet(it.owner[1])),
      it.committed === null ? flagged("no commit", Boolean(it.records)) : offsetLink(it.topic, it.partition, it.committed),
      it.end === null ? flagged("offline", true) : count(it.end),
      it.committed === null && it.records ? quiet(`up to ${count(it.records)}`) : count(it.lag),
    ]),
    "It reads no topic that you may see.",
    2,
  ),
  pager("group", parameters, place),
  element("h2", {}, "Members"),
  table(["Member", "Client id", "Instance id", "Host", "Partitions#"], members.map((it) => [it.id, it.client_id, it.instance_id ?? "–", it.host, count(it.partitions)]), "It has no members."),
];

/** @type {View<{name: string, state: string, dead_letter_topic: string | null, counts: Counts}, {}>} */
export const queues = ({ rows, place }, parameters) => [
  silence(place),
  table(
    ["Share group", "State", ...QUEUE_HEADINGS, "Dead letters"],
    rows.map((it) => [
      link(it.name, "queue", { name: it.name }),
      it.state,
      ...queueCells(it.counts),
      it.dead_letter_topic === null ? "–" : topicLink(it.dead_letter_topic),
    ]),
    "No share groups to show.",
  ),
  pager("queues", parameters, place),
];

/** @type {View<{topic: string, partition: number, start: string | null, counts: Counts}, {}>} */
export const queue = ({ rows, place }, parameters) => [
  table(
    ["Topic", "Partition#", "Oldest unsettled#", ...QUEUE_HEADINGS],
    rows.map((it) => [topicLink(it.topic), String(it.partition), offsetLink(it.topic, it.partition, it.start), ...queueCells(it.counts)]),
    "No queues to show.",
    2,
  ),
  pager("queue", parameters, place),
];

/**
 * @type {View<{mirror: string, name: string, state: string, lag: number | null, problem: string | null},
 *   {mirrors: {name: string, source: string, state: string, lag: number | null, problems: string[]}[]}>}
 */
export const mirrors = ({ mirrors, rows, place }, parameters) => [
  table(
    ["Mirror", "Source", "State", "Lag#", "Problems"],
    mirrors.map((it) => [it.name, it.source, flagged(it.state, it.state === "degraded"), count(it.lag), it.problems.join("; ")]),
    "No mirrors to show.",
  ),
  element("h2", {}, "Their topics"),
  table(
    ["Topic", "Mirror", "State", "Lag#", "Problem"],
    rows.map((it) => [topicLink(it.name), it.mirror, flagged(it.state, it.problem !== null), count(it.lag), it.problem ?? ""]),
    "No topics to show.",
    2,
  ),
  pager("mirrors", parameters, place),
];

/** @type {View<{name: string, type: string | null, version: number | null, id: number | null, level: string | null}, {}>} */
export const schemas = ({ rows, place }, parameters) => [
  table(
    ["Subject", "Type", "Compatibility", "Latest version#", "Its id#"],
    rows.map((it) => [link(it.name, "subject", { name: it.name }), it.type ?? "–", it.level ?? "–", count(it.version), String(it.id ?? "–")]),
    "No subjects to show.",
  ),
  pager("schemas", parameters, place),
];

/**
 * @param {{versions: number[], level: string | null, shown: {subject: string, version: number, id: number, schemaType: string, schema: string,
 *   deleted?: boolean, references?: {name: string, subject: string, version: number}[]}}} data
 */
export function subject({ versions, level, shown }) {
  /** @type {(text: string, name: string, version: number) => HTMLElement} */
  const versionLink = (text, name, version) => link(text, "subject", { name, version: String(version) });
  return [
    element("p", { class: "pager" }, quiet(`Versions of ${shown.subject}:`), ...versions.map((it) => versionLink(String(it), shown.subject, it))),
    tiles(["Version", `${shown.version}${shown.deleted ? ", deleted" : ""}`, shown.deleted], ["Id", String(shown.id)], ["Type", shown.schemaType], ["Compatibility", level ?? "–"]),
    element("div", { class: "card whole" }, element("code", {}, shown.schemaType === "PROTOBUF" ? shown.schema : indented(shown.schema))),
    element("h2", {}, "References"),
    table(["Name", "Subject", "Version#"], (shown.references ?? []).map((it) => [it.name, versionLink(it.subject, it.subject, it.version), count(it.version)]), "None."),
  ];
}

/**
 * @type {View<{name: string, bytes: number, offsets: number, is_uploading: boolean}, {url: string | null, is_backed_up: boolean, interval_ms: number,
 *   point: {number: number, time: number, age_ms: number} | null, problem: string | null, restored_from: string | null}>}
 */
export function storage({ rows, place, url, is_backed_up, interval_ms, point, problem, restored_from }, parameters) {
  if (url === null) return [element("p", { class: "quiet" }, "This node has no object store, so there is no backup and no tier.")];
  const isLate = is_backed_up && (point === null || point.age_ms > 3 * interval_ms + 60_000);
  return [
    element("p", { class: "quiet" }, `The object store is ${url}${restored_from === null ? "" : `, and the cluster was restored from ${restored_from}`}.`),
    element("div", {}, problem === null ? "" : warning(problem)),
    tiles(
      ["Backup", is_backed_up ? `every ${duration(interval_ms)}` : "off"],
      ["Latest restore point", point === null ? "none" : `${duration(Math.max(0, point.age_ms))} ago`, isLate],
    ),
    element("p", { class: "quiet" }, ...(point === null ? [] : [`Restore point ${point.number} is of `, time(point.time), "."])),
    element("h2", {}, "Tiered topics"),
    table(
      ["Topic", "Uploads", "In the tier#", "Offsets there#"],
      rows.map((it) => [topicLink(it.name), it.is_uploading ? "on" : "off", bytes(it.bytes), count(it.offsets)]),
      "No tiered topics to show.",
    ),
    pager("storage", parameters, place),
  ];
}
