// Finds records across partitions, one bounded step of the broker's after another.

import { ask, count, element, quiet, warning } from "./elements.js";
import { patch } from "./patch.js";
import { recordTable } from "./records.js";

/** A search pauses after this many more matches. */
const MATCHES = 200;
/** Each parameter, with its label and an example. */
const FIELDS = [
  ["from", "From", "start, 15m, 2026-01-31T12:00:00Z, -100"],
  ["to", "To", "end"],
  ["partition", "Partition", "all"],
  ["key", "Key", "the whole key"],
  ["text", "Text", "in the key, the value or a header"],
  ["field", "Field", "customer.id=42"],
];

/**
 * @param {Record<string, string>} parameters
 * @param {HTMLElement} controls
 * @param {HTMLElement} content
 * @param {AbortSignal} left It is aborted when the view is left.
 */
export function search(parameters, controls, content, left) {
  const inputs = FIELDS.map(([name, label, placeholder]) =>
    element("label", {}, quiet(label), element("input", { name, placeholder, value: parameters[name] ?? "", autocapitalize: "off" })));
  const toggle = element("button", { type: "button", hidden: "" });
  const form = /** @type {HTMLFormElement} */ (element("form", {}, ...inputs, element("div", { class: "pager" }, element("button", {}, "Find"), toggle)));
  controls.append(form);

  let running = new AbortController();
  /** @type {{rows: import("./records.js").Row[], problems: string[], read: number, cut: number, progress: number, cursor: string | null, per_partition: number | null}} */
  let found;

  /** @param {boolean} isRunning */
  function show(isRunning) {
    const { rows, problems, read, cut, progress, cursor, per_partition } = found;
    const state = isRunning ? "Searching" : cursor === null ? "Done" : "Stopped";
    toggle.hidden = cursor === null;
    toggle.textContent = isRunning ? "Stop" : "Go on";
    toggle.onclick = () => (isRunning ? (running.abort(), show(false)) : run());
    const sorted = rows.toSorted((one, other) => one.timestamp - other.timestamp);
    const extent = per_partition === null ? "" : ` With nothing to match, it shows up to ${count(per_partition)} from each partition.`;
    patch(content, [
      element("p", { class: "pager", role: "status" }, element("progress", { value: progress }), `${state}: ${count(rows.length)} found in ${count(read)} record${read === 1 ? "" : "s"}.${extent}`),
      element("div", {}, ...problems.slice(0, 10).map(warning), cut === 0 ? "" : warning(`Records that are too large or do not decode were searched only in part: ${count(cut)}.`)),
      recordTable(parameters.name, sorted, cursor === null && problems.length === 0 ? "No record matches." : "None so far.", true),
    ]);
  }

  async function run() {
    const { signal } = (running = new AbortController());
    const enough = found.rows.length + MATCHES;
    try {
      while (found.cursor !== null && found.rows.length < enough) {
        show(true);
        const step = await ask("search", { ...parameters, cursor: found.cursor }, signal, left);
        found = { ...step, rows: [...found.rows, ...step.rows], problems: [...found.problems, ...step.problems], read: found.read + step.read, cut: found.cut + step.cut };
      }
      show(false);
    } catch (error) {
      if (signal.aborted || left.aborted) return;
      show(false);
      content.prepend(element("p", { class: "warning", role: "alert", "data-key": "failure" }, /** @type {Error} */ (error).message));
    }
  }

  function start() {
    running.abort();
    found = { rows: [], problems: [], read: 0, cut: 0, progress: 0, cursor: "", per_partition: null };
    run();
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    parameters = { name: parameters.name, ...Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value)])) };
    history.replaceState(null, "", `#search?${new URLSearchParams(parameters)}`);
    start();
  };
  if (FIELDS.some(([name]) => name in parameters)) start();
}
