// The pieces that views are made of. Text only ever becomes a text node, never markup.

/** @typedef {Node | string} Content */
/** @typedef {{page: number, pages: number, total: number, silent_nodes?: number[]}} Place */
/** @typedef {{partitions: number, offline: number, damaged: number, under_replicated: number}} Health */

/**
 * @template {Element} T
 * @param {T} node
 * @param {Record<string, string | number>} attributes
 * @param {Content[]} children
 */
export function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.append(...children);
  return node;
}

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: Content[]) => HTMLElement} */
export const element = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {(text: string) => HTMLElement} */
export const quiet = (text) => element("span", { class: "quiet" }, text);

/** @type {(text: string, isBad: boolean) => HTMLElement} */
export const flagged = (text, isBad) => element("span", { class: isBad ? "bad" : "" }, text);

/** @type {(text: string, view: string, parameters: Record<string, string>) => HTMLElement} */
export const link = (text, view, parameters) => element("a", { href: `#${view}?${new URLSearchParams(parameters)}` }, text);

/** @type {(value: number | string | null | undefined) => string} */
export const count = (value) => (value == null ? "–" : BigInt(value).toLocaleString("en"));

/** @param {number | null | undefined} value */
export function bytes(value) {
  if (value == null) return "–";
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** @type {(value: number | null | undefined) => string} */
export const perSecond = (value) => (value == null ? "–" : `${bytes(value)}/s`);

/** @param {number} ms */
export function duration(ms) {
  /** @type {[number, string][]} */
  const units = [[86_400_000, "d"], [3_600_000, "h"], [60_000, "min"], [1000, "s"]];
  const [size, unit] = units.find(([it]) => ms >= it) ?? [1, "ms"];
  return `${Number((ms / size).toPrecision(3))} ${unit}`;
}

/** @param {number} timestamp */
export function time(timestamp) {
  const date = new Date(timestamp);
  return element("time", {}, timestamp < 0 || Number.isNaN(date.getTime()) ? String(timestamp) : date.toISOString());
}

/** @type {(name: string) => HTMLElement} */
export const topicLink = (name) => link(name, "topic", { name });

/** @type {(text: string) => HTMLElement} */
export const warning = (text) => element("p", { class: "warning" }, text);

/** @type {(...all: [string, Content, boolean?][]) => HTMLElement} Each is a label, a figure, and whether that is bad. */
export const tiles = (...all) =>
  element("div", { class: "tiles" }, ...all.map(([label, figure, isBad]) =>
    element("div", { class: "card" }, quiet(label), element("strong", { class: isBad ? "bad" : "" }, figure))));

/** Indents JSON without parsing it, which would round its large numbers. @param {string} json */
export function indented(json) {
  let depth = 0;
  const lineBreak = () => `\n${"  ".repeat(Math.max(0, depth))}`;
  return json.replace(/"(?:[^"\\]|\\.)*"|\{\}|\[\]|[{}[\],:]/g, (token) => {
    if (token === "{" || token === "[") return (depth++, token + lineBreak());
    if (token === "}" || token === "]") return (depth--, lineBreak() + token);
    return { ",": `,${lineBreak()}`, ":": ": " }[token] ?? token;
  });
}

/**
 * @param {string[]} headings One that ends in # is that of a column of numbers.
 * @param {Content[][]} rows
 * @param {string} whenEmpty
 * @param {number} keyColumns How many of the first columns tell a row from the others.
 */
export function table(headings, rows, whenEmpty, keyColumns = 1) {
  if (rows.length === 0) return element("p", { class: "quiet" }, whenEmpty);
  const labels = headings.map((heading) => heading.replace("#", ""));
  /** @type {(tag: string, cells: Content[]) => HTMLElement} */
  const row = (tag, cells) => {
    const key = JSON.stringify(cells.slice(0, keyColumns).map((it) => (typeof it === "string" ? it : it.textContent)));
    return element("tr", { "data-key": key }, ...cells.map((cell, column) =>
      element(tag, { class: headings[column].endsWith("#") ? "number" : "", "data-label": labels[column] }, cell)));
  };
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return element("div", { class: "card" }, element("table", {}, element("thead", {}, row("th", labels)), body));
}

/**
 * Gets a route's JSON. A frozen broker accepts the connection and never answers, so there is a time limit.
 * @param {string} view
 * @param {Record<string, string>} parameters
 * @param {AbortSignal[]} signals
 */
export async function ask(view, parameters, ...signals) {
  let response, text;
  try {
    // The page's own address may hold a password, which fetch refuses.
    const url = new URL(`console/${view}?${new URLSearchParams(parameters)}`, location.origin + location.pathname);
    response = await fetch(url, { signal: AbortSignal.any([AbortSignal.timeout(5000), ...signals]) });
    text = await response.text();
  } catch (cause) {
    throw new Error("The broker does not answer.", { cause });
  }
  if (!response.ok) throw new Error(text);
  return JSON.parse(text);
}

/** @type {(view: string, parameters: Record<string, string>, place: Place) => Content} */
export function pager(view, parameters, { page, pages, total }) {
  if (pages === 1) return "";
  /** @type {(text: string, to: number) => Content} */
  const step = (text, to) => (to === page ? quiet(text) : link(text, view, { ...parameters, page: String(to) }));
  return element(
    "p",
    { class: "pager" },
    step("First", 0),
    step("Previous", Math.max(page - 1, 0)),
    `Page ${page + 1} of ${pages}, ${count(total)} in all`,
    step("Next", Math.min(page + 1, pages - 1)),
    step("Last", pages - 1),
  );
}
