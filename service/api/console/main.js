// Picks the view that the address names, and keeps it up to date.

import { openDialog } from "./actions.js";
import { Refusal, address, get, pool, query } from "./api.js";
import { h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { machine, machines } from "./machines.js";
import { overview } from "./overview.js";
import { id, quiet, section } from "./widgets.js";
import { workflow } from "./workflow.js";
import { workflows } from "./workflows.js";

const REFRESH_MS = 2000, NOTICE_MS = 15000;
// A slow answer is asked for less often, so that an open console costs the service little.
const REST_FACTOR = 5;
const VIEWS = { overview, workflows, workflow, machines, machine };
const name = Object.hasOwn(VIEWS, query.view) ? query.view : "overview";
const byId = (key) => document.getElementById(key);

let access, timer, noticeTimer, latest = 0;

function header({ pools, owner }) {
  const tab = (view) => {
    const current = view.startsWith(name) && (view === name ? "page" : "true");
    const href = address({ view: view === "overview" ? null : view });
    return h("a", { href, "aria-current": current }, sentence(view));
  };
  const option = (each) => h("option", { value: each, selected: each === pool, "data-key": each }, each);
  return [
    h("strong", "raise-scheduler"),
    h("nav", { "aria-label": "Views" }, ["overview", "workflows", "machines"].map(tab), h("a", { href: "docs" }, "API")),
    owner != null && quiet("only the workflows of ", id(owner)),
    h("form",
      h("label", "Pool ", h("select", { name: "pool" }, [...new Set([...pools, pool])].map(option))),
      h("button", "Open")),
  ];
}

// The page for an address that names something unknown, or that this key may not see.
function wayOn(refusal) {
  const isKnown = access.pools.includes(pool);
  const link = (each) => h("li", h("a", { href: address({ pool: each }) }, id(each)));
  const back = (view) => h("li", h("a", { href: address({ view }) }, `All ${view} of this pool`));
  const missing = { unknown_workflow: "workflow", unknown_machine: "machine" }[refusal.code];
  let text = sentence(refusal.message);
  if (refusal.status === 404 && !isKnown) text = ["There is no pool ", id(pool), "."];
  else if (missing) text = [`This pool has no ${missing} `, id(query.id ?? ""), ". One that ended long ago is forgotten."];
  return [
    h("div", { class: "heading" }, h("h1", "This address cannot be shown")),
    section("way-on", "Where to go from here",
      h("p", text),
      isKnown ? h("ul", back("workflows"), back("machines")) : h("ul", access.pools.map(link)),
      !access.pools.length && h("p", "There are no pools yet. An engine makes one when it declares its machines.")),
  ];
}

async function content() {
  access = await get("access");
  patch(byId("header"), h("div", header(access)));
  if (!query.pool && access.pools.length && !access.pools.includes(pool)) {
    location.replace(address({ ...query, pool: access.pools[0] }));
    return [];
  }
  try {
    return await VIEWS[name](access);
  } catch (error) {
    if (error instanceof Refusal && [403, 404, 422].includes(error.status)) return wayOn(error);
    throw error;
  }
}

async function refresh() {
  clearTimeout(timer);
  const started = performance.now(), turn = ++latest, isFirst = !byId("view").hasChildNodes();
  let problem = "";
  try {
    const parts = document.hidden && !isFirst ? null : await content();
    if (turn !== latest) return;
    if (parts) patch(byId("view"), h("div", parts));
    if (isFirst) byId(location.hash.slice(1))?.scrollIntoView();
  } catch (error) {
    if (turn !== latest) return;
    problem = error instanceof Refusal ? error.message : `No answer from the service (${error.message}).`;
    if (error.status === 401) problem = "Reload the page, and give a key as the password.";
    // This page's own route leads to the replica that has the pool now.
    if (error.code === "pool_elsewhere") setTimeout(() => location.reload(), REFRESH_MS);
  }
  if (byId("problem").textContent !== problem) byId("problem").textContent = problem;
  byId("problem").hidden = !problem;
  const took = problem ? 0 : performance.now() - started;
  timer = setTimeout(refresh, Math.max(REFRESH_MS, REST_FACTOR * took));
}

async function announce(outcome) {
  byId("notice").textContent = outcome;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => byId("notice").replaceChildren(), NOTICE_MS);
  await refresh();
  // The button that had the focus may be gone.
  if (document.activeElement === document.body) byId("view").focus({ preventScroll: true });
}

document.addEventListener("click", ({ target }) => {
  const { action, subject } = target.closest("[data-action]")?.dataset ?? {};
  if (action === "copy") {
    // Unlike the clipboard's own interface, this also works over plain HTTP.
    getSelection().selectAllChildren(document.querySelector("h1 .id"));
    announce(document.execCommand("copy") ? "The id is copied." : "The id is selected.");
  } else if (action) openDialog(action, JSON.parse(subject), access.needs_key, announce);
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.title = [query.id, sentence(name), pool, "raise-scheduler"].filter(Boolean).join(" · ");
refresh();
