// The pieces that views are made of. Text only ever becomes a text node, never markup.

/** @typedef {Node | string} Content */
/** @typedef {{page: number, pages: number, total: number}} Place */
/** @typedef {{partitions: number, leaderless: number, under_replicated: number}} Health */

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

/** @param {number} value */
export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/**
 * @param {string[]} headings One that ends in # is that of a column of numbers.
 * @param {Content[][]} rows
 * @param {string} whenEmpty
 */
export function table(headings, rows, whenEmpty) {
  if (rows.length === 0) return element("p", { class: "quiet" }, whenEmpty);
  /** @type {(tag: string, cells: Content[]) => HTMLElement} */
  const row = (tag, cells) =>
    element("tr", {}, ...cells.map((cell, column) => element(tag, { class: headings[column].endsWith("#") ? "number" : "" }, cell)));
  const head = element("thead", {}, row("th", headings.map((heading) => heading.replace("#", ""))));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return element("div", { class: "card" }, element("table", {}, head, body));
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
