// @ts-check
// Asks the daemon once a second, and keeps the choice of VIPs in the page's address.

import { badge, byId, duration, fetchJson, fill, pause, timeOfDay, tone } from "./common.js";
import { showNode } from "./node.js";
import { clearSite, refreshSite } from "./site.js";
import { namesInUse, showVips } from "./vips.js";

/** @typedef {import("./common.js").Json} Json */

/** The daemon selects the rows, so the page's work does not grow with the number of VIPs. */
const ROWS = 100;
const MAX_DETAILS = 8;

const filter = /** @type {HTMLInputElement} */ (byId("filter"));
const choice = { view: "", q: "", state: "", offset: 0 };
/** @type {Json[]} */
let events = [];
/** @type {{status: Json, query: string, at: number} | undefined} */
let shown;
let requestsMade = 0;
let requestShown = 0;

function readChoice() {
  const given = new URLSearchParams(location.hash.slice(1));
  const state = given.get("state") ?? "";
  choice.view = given.get("view") === "site" ? "site" : "";
  choice.q = given.get("q") ?? "";
  choice.state = stateButtons().some((button) => button.dataset.state === state) ? state : "";
  choice.offset = Math.max(0, Number.parseInt(given.get("offset") ?? "", 10) || 0);
  filter.value = choice.q;
}

/** @param {Partial<typeof choice>} change */
function choose(change) {
  Object.assign(choice, { offset: 0 }, change);
  const given = Object.entries(choice).filter(([, value]) => value);
  history.replaceState(
    null,
    "",
    `#${new URLSearchParams(given.map(([key, value]) => [key, String(value)]))}`,
  );
  refresh();
}

const stateButtons = () => [...byId("states").querySelectorAll("button")];

const viewButtons = () => [...byId("views").querySelectorAll("button")];

/** @param {Json} status */
function showView({ site }) {
  const view = site ? choice.view : "";
  byId("views").hidden = !site;
  byId("node-view").hidden = view !== "";
  byId("site-view").hidden = view !== "site";
  for (const button of viewButtons()) button.ariaPressed = String(button.dataset.view === view);
  if (view === "site") refreshSite();
  else clearSite();
}

function query() {
  const query = new URLSearchParams({
    q: choice.q.trim(),
    limit: String(ROWS),
    offset: String(choice.offset),
  });
  if (choice.state === "pending") query.set("pending", "true");
  else if (choice.state) query.set("state", choice.state);
  return query.toString();
}

/** @param {Json} status */
function showChoice({ totals, vips }) {
  for (const button of stateButtons()) {
    const state = button.dataset.state ?? "";
    const colour = state === "announced" && totals.unheld ? "warn" : tone(state);
    button.textContent = `${totals[state]} ${state}`;
    button.className = totals[state] ? colour : "quiet";
    button.ariaPressed = String(state === choice.state);
  }
  const last = choice.offset + vips.length;
  const isPaged = totals.matched > vips.length;
  const range = `${choice.offset + 1} to ${last} of ${totals.matched}, the worst off first`;
  byId("more").textContent = isPaged ? range : vips.length ? "" : "No VIP matches.";
  // A button that is disabled would lose the focus.
  byId("previous").ariaDisabled = String(choice.offset === 0);
  byId("next").ariaDisabled = String(last >= totals.matched);
  byId("previous").hidden = !isPaged;
  byId("next").hidden = !isPaged;
}

/** A VIP that is gone has none. */
async function fetchDetails() {
  /** @type {Map<string, Json>} */
  const detailsByVip = new Map();
  const fetches = namesInUse()
    .slice(0, MAX_DETAILS)
    .map(async (name) => {
      detailsByVip.set(name, await fetchJson(`api/v1/vips/${encodeURIComponent(name)}`));
    });
  await Promise.allSettled(fetches);
  return detailsByVip;
}

async function refresh() {
  const request = ++requestsMade;
  const asked = query();
  try {
    const [status, detailsByVip] = await Promise.all([
      fetchJson(`status?${asked}`),
      fetchDetails(),
    ]);
    const earlier = status.started_at === shown?.status.started_at ? events : [];
    const news = await fetchJson(`api/v1/events?after=${earlier.at(-1)?.id ?? 0}`);
    if (request < requestShown || asked !== query()) return;
    requestShown = request;
    if (choice.offset > 0 && status.vips.length === 0) return choose({});
    events = [...earlier, ...news.events].slice(-ROWS);
    show(status, detailsByVip, asked);
  } catch (error) {
    if (request > requestShown) showLoss(/** @type {Error} */ (error).message);
  }
}

/** @param {Json} status @param {Map<string, Json>} detailsByVip @param {string} asked */
function show(status, detailsByVip, asked) {
  // A row that is in use stays when a change of state takes it off the list.
  const isListed = (/** @type {Json} */ details) =>
    status.vips.some((/** @type {Json} */ vip) => vip.name === details.name);
  const kept = [...detailsByVip.values()].filter(
    (details) => asked === shown?.query && !isListed(details),
  );
  shown = { status, query: asked, at: performance.now() };

  document.title = `${status.not_ready.length ? "Not ready: " : ""}felis on ${status.hostname}`;
  document.body.classList.remove("lost");
  byId("lost").textContent = "";
  showView(status);
  showNode(status, events);
  showChoice(status);
  showVips([...kept, ...status.vips], detailsByVip, status, refresh);
}

/** @param {string} reason */
function showLoss(reason) {
  const since = shown ? ` since ${timeOfDay(shown.status.now)}` : "";
  const ago = shown ? `, ${duration((performance.now() - shown.at) / 1000)} ago` : "";
  document.title = `No answer${since}: felis on ${shown?.status.hostname ?? location.hostname}`;
  document.body.classList.add("lost");
  byId("lost").textContent =
    `No answer from felis${since}${ago}: ${reason}. All that this page shows is out of date.`;
  fill(byId("ready"), [badge("no answer")]);
  clearSite();
}

filter.addEventListener("input", () => choose({ q: filter.value }));
for (const button of stateButtons()) {
  const { state } = button.dataset;
  button.addEventListener("click", () => choose({ state: state === choice.state ? "" : state }));
}
for (const button of viewButtons()) {
  button.addEventListener("click", () => choose({ view: button.dataset.view }));
}
for (const [id, step] of /** @type {const} */ ([
  ["previous", -ROWS],
  ["next", ROWS],
])) {
  byId(id).addEventListener("click", () => {
    if (byId(id).ariaDisabled !== "true") choose({ offset: Math.max(0, choice.offset + step) });
  });
}
addEventListener("hashchange", () => {
  readChoice();
  refresh();
});
// A browser slows a hidden tab's timers.
document.addEventListener("visibilitychange", refresh);

readChoice();
for (;;) {
  await refresh();
  await pause(1);
}
