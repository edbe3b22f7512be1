// Lists of records, and one record in full.

import { bytes, count, element, indented, link, quiet, table, time, topicLink, warning } from "./elements.js";

/**
 * @typedef {{form: "json" | "text" | "hex", text: string, is_cut: boolean, bytes: number, integer: string | null,
 *   schema: number | null, problem: string | null} | null} Field
 * @typedef {{partition: number, offset: string, timestamp: number, fate: "visible" | "aborted" | "undecided", key: Field,
 *   value: Field, headers: [Field, Field][], header_count: number | null,
 *   original: {topic: string, partition: number, offset: string | null} | null}} Row
 * @typedef {import("./elements.js").Content} Content
 */

const FATES = { visible: "", aborted: "aborted", undecided: "transaction not yet stable" };

/** @type {(text: string, kind?: string) => HTMLElement} */
const tag = (text, kind = "") => element("span", { class: `tag ${kind}` }, text);

/** @type {(field: Field, isWhole?: boolean) => HTMLElement} */
function shown(field, isWhole = false) {
  if (field === null) return quiet("null");
  if (field.bytes === 0) return quiet("empty");
  const { form, text, is_cut, integer, schema, problem } = field;
  return element(
    "span",
    {},
    form === "hex" ? tag("hex") : "",
    element("code", {}, isWhole && form === "json" ? indented(text) : text),
    is_cut ? quiet(` … ${bytes(field.bytes)} in all`) : "",
    integer === null ? "" : quiet(` (the integer ${integer})`),
    schema === null ? "" : element("span", { class: "tag" }, link(`schema ${schema}`, "subject", { id: String(schema) })),
    problem === null ? "" : tag(`does not decode: ${problem}`, "bad"),
  );
}

/** @type {(row: Row) => Content[]} */
const notes = ({ fate, original }) => [
  FATES[fate] && tag(FATES[fate], fate === "aborted" ? "bad" : ""),
  original?.offset == null
    ? ""
    : element("span", { class: "tag" }, link("Original record", "record", { name: original.topic, partition: String(original.partition), offset: original.offset })),
];

/** @type {(row: Row) => Content} */
const moreHeaders = ({ headers, header_count }) =>
  header_count === headers.length ? "" : quiet(header_count === null ? "The record is too large for its headers to be read." : `${count(header_count - headers.length)} more`);

/** @type {(name: string, rows: Row[], whenEmpty: string, withPartitions: boolean) => HTMLElement} */
export const recordTable = (name, rows, whenEmpty, withPartitions) =>
  table(
    [...(withPartitions ? ["Partition#"] : []), "Offset#", "Time", "Key", "Value", "Headers"],
    rows.map((it) => [
      ...(withPartitions ? [String(it.partition)] : []),
      link(count(it.offset), "record", { name, partition: String(it.partition), offset: it.offset }),
      element("div", {}, time(it.timestamp), element("div", {}, ...notes(it))),
      shown(it.key),
      shown(it.value),
      element("div", {}, ...it.headers.map(([key, value]) => element("div", {}, shown(key), quiet(" = "), shown(value))), moreHeaders(it)),
    ]),
    whenEmpty,
    withPartitions ? 2 : 1,
  );

/** @type {(data: {rows: Row[], start: string, end: string, earlier: string | null, later: string | null}, parameters: Record<string, string>) => Content[]} */
export function records({ rows, start, end, earlier, later }, { name, partition }) {
  /** @type {(text: string, parameter: string, offset: string | null) => HTMLElement} */
  const step = (text, parameter, offset) => (offset === null ? quiet(text) : link(text, "records", { name, partition, [parameter]: offset }));
  return [
    element("p", { class: "pager" }, step("Oldest", "offset", start), step("Earlier", "before", earlier), step("Later", "offset", later),
      step("Latest", "end", end), link("Find records", "search", { name }),
      quiet(`The partition starts at ${count(start)}, and its next offset is ${count(end)}.`)),
    recordTable(name, rows, "No records here.", false),
  ];
}

/** @type {(row: Row, parameters: Record<string, string>) => Content[]} */
export function record(row, { name, partition, offset }) {
  /** @type {(title: string, part: "key" | "value") => Content[]} */
  const section = (title, part) => {
    const href = `console/download?${new URLSearchParams({ name, partition, offset, part })}`;
    const download = element("a", { href, download: `${name}-${partition}-${offset}.${part}` }, `Download the ${part}`);
    return [
      element("h2", { class: "pager" }, title, ...(row[part] ? [quiet(bytes(row[part].bytes)), download] : [])),
      element("div", { class: "card whole" }, shown(row[part], true)),
    ];
  };
  return [
    element("p", { class: "pager" }, time(row.timestamp), topicLink(name), link("Records from here", "records", { name, partition, offset }), ...notes(row)),
    row.fate === "aborted" ? warning("Its transaction was aborted, so consumers with read_committed never see it.") : "",
    ...section("Key", "key"),
    ...section("Value", "value"),
    element("h2", {}, "Headers"),
    table(["#", "Name", "Value"], row.headers.map(([key, value], place) => [String(place + 1), shown(key), shown(value)]), "None."),
    moreHeaders(row),
  ];
}
