// Shows the view that the address names, and keeps it fresh while the tab is visible.

import { ask, element } from "./elements.js";
import { overview, overviewWithoutAnswer } from "./overview.js";
import { patch } from "./patch.js";
import { record, records } from "./records.js";
import { search } from "./search.js";
import * as views from "./views.js";

const REFRESH_MS = 2000;

/**
 * @typedef {Record<string, string>} Parameters
 * @typedef {import("./elements.js").Content} Content
 * @typedef {object} Route
 * @property {string} tab
 * @property {(parameters: Parameters) => string} title
 * @property {(data: any, parameters: Parameters) => Content[]} [render] Without it, the view fetches for itself.
 * @property {() => Content[]} [withoutAnswer] What takes the place of figures that would be out of date.
 * @property {(data: any) => Parameters} [pin] What refreshes ask for besides, so that the same rows stay.
 * @property {boolean} [isFixed] Once it is shown, it is not fetched again.
 * @property {[string, string]} [field] A parameter that can be typed, and its label.
 */

/** @type {[string, string]} */
const SEARCH = ["search", "Search"];
/** @type {[string, Route][]} */
const NAMED_ROUTES = [
  ["overview", { tab: "overview", title: () => "Overview", render: overview, withoutAnswer: overviewWithoutAnswer }],
  ["topics", { tab: "topics", title: () => "Topics", render: views.topics, field: SEARCH }],
  ["topic", { tab: "topics", title: (it) => `Topic ${it.name}`, render: views.topic }],
  ["records", { tab: "topics", title: (it) => `${it.name}, partition ${it.partition}`, render: records, field: ["offset", "From offset, time or age"], pin: (it) => ({ offset: it.from }) }],
  ["record", { tab: "topics", title: (it) => `${it.name}, partition ${it.partition}, offset ${it.offset}`, render: record, isFixed: true }],
  ["search", { tab: "topics", title: (it) => `Find records in ${it.name}` }],
  ["groups", { tab: "groups", title: () => "Consumer groups", render: views.groups, field: SEARCH }],
  ["group", { tab: "groups", title: (it) => `Group ${it.name}`, render: views.group }],
  ["queues", { tab: "queues", title: () => "Queues", render: views.queues, field: SEARCH }],
  ["queue", { tab: "queues", title: (it) => `Share group ${it.name}`, render: views.queue }],
  ["schemas", { tab: "schemas", title: () => "Schemas", render: views.schemas, field: SEARCH }],
  ["subject", { tab: "schemas", title: (it) => (it.id ? `Schema ${it.id}` : `Subject ${it.name}`), render: views.subject }],
  ["storage", { tab: "storage", title: () => "Backup and tiers", render: views.storage, field: SEARCH }],
  ["mirrors", { tab: "mirrors", title: () => "Mirrors", render: views.mirrors, field: SEARCH }],
];
const ROUTES = new Map(NAMED_ROUTES);

const [heading, controls, problem, content] = ["heading", "controls", "problem", "content"].map(
  (id) => /** @type {HTMLElement} */ (document.getElementById(id)),
);
let current = new AbortController();
let timer = 0;
/** @type {Parameters} */
let pinned = {};

function locate() {
  const [asked, query] = location.hash.slice(1).split(/\?(.*)/s);
  const view = ROUTES.has(asked) ? asked : "overview";
  return { view, route: /** @type {Route} */ (ROUTES.get(view)), parameters: Object.fromEntries(new URLSearchParams(query)) };
}

/** Ends what is under way, and gives the signal that will end what follows. */
function takeOver() {
  clearTimeout(timer);
  current.abort();
  current = new AbortController();
  return current.signal;
}

async function refresh() {
  const { view, route, parameters } = locate();
  if (!route.render) return;
  const signal = takeOver();
  try {
    const data = await ask(view, { ...parameters, ...pinned }, signal);
    patch(content, route.render(data, parameters));
    pinned = route.pin?.(data) ?? {};
    patch(problem, ["This node hears no controller, so what it shows may be out of date."]);
    problem.hidden = data.has_controller;
    if (route.isFixed) return;
  } catch (error) {
    if (signal.aborted) return;
    patch(problem, [/** @type {Error} */ (error).message]);
    problem.hidden = false;
    if (route.withoutAnswer) patch(content, route.withoutAnswer());
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function open() {
  const { view, route, parameters } = locate();
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.getAttribute("href") === `#${route.tab}` ? "page" : null;
  }
  document.title = `${route.title(parameters)} · Ringlane`;
  heading.replaceChildren(element("h1", {}, route.title(parameters)));
  if (route.field) {
    const [name, label] = route.field;
    const input = /** @type {HTMLInputElement} */ (
      element("input", { type: "search", placeholder: label, "aria-label": label, value: parameters[name] ?? "" })
    );
    input.oninput = () => {
      history.replaceState(null, "", `#${view}?${new URLSearchParams({ ...parameters, page: "0", before: "", [name]: input.value })}`);
      pinned = {};
      refresh();
    };
    heading.append(input);
  }
  pinned = {};
  problem.hidden = true;
  controls.replaceChildren();
  content.replaceChildren();
  if (route.render) refresh();
  else search(parameters, controls, content, takeOver());
}

addEventListener("hashchange", open);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
open();
