// @ts-check
// Asks the daemon once a second, and keeps the choice of VIPs in the page's address.

import { badge, byId, duration, fetchJson, fill, pause, timeOfDay, tone } from "./common.js";
import { showNode } from "./node.js";
import { clearSite, refreshSite } from "./site.js";
import { refreshDetails, showVips } from "./vips.js";

/** @typedef {import("./common.js").Json} Json */

/** The daemon selects the rows, so the page's work does not grow with the number of VIPs. */
const ROWS = 100;
const BLOCKS = 20;
/** The categories whose buttons are there even when they have no VIP. */
const STATES = ["announced", "pessimized", "withdrawn", "pending"];

const filter = /** @type {HTMLInputElement} */ (byId("filter"));
const choice = { view: "", q: "", state: "", sort: "", offset: 0 };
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
  choice.sort = given.get("sort") === "traffic" ? "traffic" : "";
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
  if (choice.state) query.set("category", choice.state);
  if (choice.sort) query.set("sort", choice.sort);
  return query.toString();
}

/** @param {Json} status */
function showChoice({ totals, vips }) {
  for (const button of stateButtons()) {
    const state = button.dataset.state ?? "";
    const count = totals.categories[state]?.count ?? 0;
    button.textContent = `${count} ${button.dataset.label ?? state}`;
    button.className = count ? tone(state) : "quiet";
    button.ariaPressed = String(state === choice.state);
    button.hidden = !count && !STATES.includes(state) && state !== choice.state;
  }
  byId("busiest").ariaPressed = String(choice.sort === "traffic");
  const others = choice.q.trim() ? totals.hidden : 0;
  const matches = others === 1 ? "1 VIP that matches is" : `${others} VIPs that match are`;
  byId("others").hidden = !others;
  byId("others-text").textContent = `${matches} hidden by the button that is pressed.`;

  const last = choice.offset + vips.length;
  const isPaged = totals.matched > vips.length;
  const order = choice.sort ? "the busiest" : "the worst off";
  const range = `${choice.offset + 1} to ${last} of ${totals.matched}, ${order} first`;
  byId("more").textContent = isPaged ? range : vips.length || others ? "" : "No VIP matches.";
  // A button that is disabled would lose the focus.
  byId("previous").ariaDisabled = String(choice.offset === 0);
  byId("next").ariaDisabled = String(last >= totals.matched);
  byId("previous").hidden = !isPaged;
  byId("next").hidden = !isPaged;
}

async function refresh() {
  const request = ++requestsMade;
  const asked = query();
  const earlier = events;
  try {
    const [status, news, blocks] = await Promise.all([
      fetchJson(`status?${asked}`),
      fetchJson(`api/v1/events?after=${earlier.at(-1)?.id ?? 0}`),
      shown?.status.blocks ? fetchJson(`api/v1/blocks?limit=${BLOCKS}`) : undefined,
    ]);
    if (request < requestShown || asked !== query()) return;
    requestShown = request;
    if (choice.offset > 0 && status.vips.length === 0) return choose({});
    // A daemon that has been started again numbers its events anew.
    const isNewDaemon = earlier.length > 0 && status.started_at !== shown?.status.started_at;
    events = isNewDaemon ? [] : [...earlier, ...news.events].slice(-ROWS);
    show(status, blocks, asked);
  } catch (error) {
    if (request > requestShown) showLoss(/** @type {Error} */ (error).message);
  }
}

/** @param {Json} status @param {Json | undefined} blocks @param {string} asked */
function show(status, blocks, asked) {
  const isSameList = asked === shown?.query;
  shown = { status, query: asked, at: performance.now() };

  document.title = `${status.not_ready.length ? "Not ready: " : ""}felis on ${status.hostname}`;
  document.body.classList.remove("lost");
  byId("lost").textContent = "";
  showView(status);
  showNode(status, events, blocks);
  showChoice(status);
  showVips(status, isSameList);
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
byId("busiest").addEventListener("click", () => choose({ sort: choice.sort ? "" : "traffic" }));
byId("show-others").addEventListener("click", () => choose({ state: "" }));
byId("banners").addEventListener("click", ({ target }) => {
  const state = /** @type {HTMLElement} */ (target).dataset.show;
  if (!state) return;
  filter.value = "";
  choose({ state, q: "" });
  byId("list").scrollIntoView();
});
for (const button of viewButtons()) {
  button.addEventListener("click", () => choose({ view: button.dataset.view }));
}
for (const [id, step] of /** @type {const} */ ([
  ["previous", -ROWS],
  ["next", ROWS],
])) {
  byId(id).addEventListener("click", () => {
    if (byId(id).ariaDisabled === "true") return;
    choose({ offset: Math.max(0, choice.offset + step) });
    byId("list").scrollIntoView();
  });
}
addEventListener("hashchange", () => {
  readChoice();
  refresh();
});
// A browser slows a hidden tab's timers.
document.addEventListener("visibilitychange", refresh);

/** @param {() => Promise<unknown>} work */
async function everySecond(work) {
  for (;;) await Promise.all([work(), pause(1)]);
}

readChoice();
everySecond(refresh);
everySecond(refreshDetails);
