// The parts that several views are made of.

import { address, pool, query } from "./api.js";
import { h } from "./dom.js";
import { NONE, count, moment, relative, words } from "./format.js";

const TONES = {
  bad: ["lost", "failing", "expired", "overdue", "missed", "deadline_missed", "unplaceable", "failed"],
  warn: ["at_risk", "deadline_at_risk", "silent_engine", "fails_type", "slow", "model", "cordoned",
    "draining", "abandoned"],
  good: ["finished", "met", "on_track", "active"],
  busy: ["running"],
};

export function badge(name) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(name)) ?? "";
  return h("span", { class: `badge ${tone}` }, words(name));
}

// An id or a name, whole, and set apart from the direction of the text around it.
export const id = (text) => h("bdi", { class: "id" }, text);
const idLink = (text, href) => h("a", { href, draggable: "false" }, id(text));
export const workflowLink = (name) => idLink(name, address({ view: "workflow", id: name }));
export const machineLink = (name) =>
  name == null ? NONE : idLink(name, address({ view: "machine", id: name }));
export const taskLink = (workflow, task) =>
  idLink(task, address({ view: "workflow", id: workflow, task }));
export const ownerLink = (owner) =>
  owner == null ? "no owner" : idLink(owner, address({ view: "workflows", owner }));

export const quiet = (...parts) => h("span", { class: "quiet" }, parts);
export const below = (...parts) => h("div", { class: "quiet" }, parts);

export const when = (time, now) =>
  time == null ? NONE : [relative(time, now), below(moment(time, now))];

export const section = (key, title, ...parts) =>
  h("section", { id: key, "data-key": key }, h("h2", title), parts);

export const heading = (kind, name, ...parts) =>
  h("div", { class: "heading", "data-key": "heading" },
    h("h1", quiet(`${kind} `), id(name)),
    h("button", { "data-action": "copy" }, "Copy id"),
    parts);

// A button for `actions.js`. `subject` is what the action needs to know.
export const action = (name, label, subject, attributes = {}) =>
  h("button", { "data-action": name, "data-subject": JSON.stringify(subject), ...attributes }, label);

export const figures = (all) =>
  h("dl", { class: "figures" },
    Object.entries(all).map(([name, value]) =>
      h("div", { "data-key": name }, h("dt", name), h("dd", value))));

// Parts of a whole, side by side. `shares` has each part's share under its class.
export const meter = (shares, label) =>
  h("div", { class: "meter", role: "img", "aria-label": label },
    Object.entries(shares).map(([name, share]) =>
      h("span", { class: name, style: `width: ${100 * Math.min(1, share || 0)}%` })));

// `columns` has a function of a row under each heading. In a narrow window each row is a block.
export function table(rows, keyOf, columns, ifEmpty) {
  if (!rows.length) return h("p", { class: "quiet" }, ifEmpty);
  const cells = (row) =>
    Object.entries(columns).map(([name, cell]) => h("td", { "data-label": name }, h("div", cell(row))));
  return h("table",
    h("thead", h("tr", Object.keys(columns).map((name) => h("th", { scope: "col" }, name)))),
    h("tbody", rows.map((row, place) => h("tr", { "data-key": keyOf(row, place) }, cells(row)))));
}

export const textField = (name, label) =>
  h("label", label, h("input", { type: "search", name, value: query[name] ?? "" }));

// `options` has each value's label.
export const choice = (name, label, options) =>
  h("label", label,
    h("select", { name },
      Object.entries(options).map(([value, text]) =>
        h("option", { value, selected: value === query[name] }, text))));

// A choice from the address, unless it is none of the options.
export const chosen = (name, options) => (Object.hasOwn(options, query[name]) ? query[name] : null);

// A form that leads to this view's own address, with the fields as its query.
export const filters = (fixed, ...fields) =>
  h("form", { class: "filters", role: "search" },
    Object.entries({ pool, ...fixed }).map(([name, value]) =>
      h("input", { type: "hidden", name, value })),
    fields,
    h("button", "Apply"));

export const PAGE_SIZE = 100;
export const offset = /^\d{1,9}$/.test(query.offset) ? Number(query.offset) : 0;

export function pager(total, noun) {
  const link = (start, text) => h("a", { href: address({ ...query, offset: start }) }, text);
  const last = Math.min(total, offset + PAGE_SIZE);
  return h("nav", { class: "pager", "aria-label": `Pages of ${noun}` },
    offset < total && quiet(`${count(offset + 1)} to ${count(last)} of ${count(total)} ${noun}`),
    offset > 0 && link(offset < total ? Math.max(0, offset - PAGE_SIZE) : 0, "Previous"),
    last < total && link(last, "Next"));
}
