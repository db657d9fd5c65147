// @ts-check
// The Site view: VIPs against nodes. The nodes are asked only while somebody looks.

import { age, badge, byId, element, fetchJson, fill, keyed, quantity } from "./common.js";

/** @typedef {import("./common.js").Json} Json */

const ROWS = 50;

const filter = /** @type {HTMLInputElement} */ (byId("site-filter"));
/** The `after` of each page up to the one that is shown. */
let pages = [""];
/** @type {string | null} */
let next = null;
let isAsking = false;

const query = () =>
  String(new URLSearchParams({ q: filter.value, after: pages.at(-1) ?? "", limit: String(ROWS) }));

export async function refreshSite() {
  if (isAsking || byId("site-view").hidden || document.hidden) return;
  isAsking = true;
  const asked = query();
  const view = await fetchJson(`api/v1/site?${asked}`).catch((error) => ({
    // What was shown must not be taken for the present.
    warnings: [`there is no view of the site: ${error.message}`],
    nodes: [],
    vips: [],
    next: null,
  }));
  isAsking = false;
  if (asked === query()) show(view);
  else refreshSite();
}

/** Empties the view, which is out of date once nobody has looked. */
export function clearSite() {
  for (const id of ["site-banners", "site-nodes", "site-vips"]) fill(byId(id), []);
}

/** @param {Json} view */
function show(view) {
  const { nodes, vips, warnings, now } = /** @type {Record<string, any>} */ (view);
  fill(
    byId("site-banners"),
    warnings.map((/** @type {string} */ text) => element("p", "banner warn", `Warning: ${text}`)),
  );
  fill(byId("site-nodes"), [
    headings(["Node", "State", "Version", "Files", "Announced", "Packets/s", "Share", "Why"]),
    ...nodes.map((/** @type {Json} */ node) => nodeRow(node, now)),
  ]);
  fill(byId("site-vips"), [
    headings(["VIP", ...nodes.map(label)]),
    ...vips.map((/** @type {Json} */ vip) => vipRow(vip, now)),
  ]);
  next = view.next;
  byId("site-previous").hidden = pages.length === 1;
  byId("site-next").hidden = next === null;
  byId("site-more").textContent = vips.length || !nodes.length ? "" : "No VIP matches.";
}

/** @param {Json} node @returns {string} */
const label = (node) => node.hostname ?? node.address;

/** @param {string[]} names */
const headings = (names) => element("tr", "", ...names.map((name) => element("th", "", name)));

/** @param {number | null} share */
const percent = (share) => (share === null ? "" : `${Math.round(share * 100)}%`);

/** @param {Json} drain @param {string} now */
const origin = (drain, now) => `for ${age(drain.since, now)}${drain.by ? `, by ${drain.by}` : ""}`;

/** @param {Json} node @param {string} now */
function nodeRow(node, now) {
  const { drain, ready } = node;
  const state = ready === null ? "unknown" : drain ? "drained" : ready ? "ready" : "not ready";
  const why = [
    drain && `drained ${origin(drain, now)}${drain.reason ? `: ${drain.reason}` : ""}`,
    node.weight_percent && `weights at ${node.weight_percent}%`,
    node.problem,
  ];
  const cells = [
    node.version,
    node.config_digest,
    node.vips !== null && `${node.announced} of ${node.vips}`,
    node.passed_pps !== null && quantity(node.passed_pps),
    percent(node.share),
    why.filter(Boolean).join("; "),
  ];
  const address = node.hostname && element("p", "quiet", node.address);
  return element(
    "tr",
    "",
    element("td", "", element("b", "", label(node)), address),
    element("td", "", badge(state)),
    ...cells.map((text) => element("td", "", text)),
  );
}

/** @param {Json} vip @param {string} now */
function vipRow(vip, now) {
  const heading = element(
    "td",
    "",
    element("b", "", vip.name),
    element("p", "quiet", `${vip.serving} of ${vip.nodes.length} serving`),
    ...vip.warnings.map((/** @type {string} */ text) => element("p", "warn", text)),
  );
  const cells = vip.nodes.map((/** @type {Json} */ on) => cell(on, now));
  return keyed(`VIP ${vip.name}`, element("tr", "", heading, ...cells));
}

/** @param {Json} on @param {string} now */
function cell(on, now) {
  if (on.state_name === "absent") return element("td", "quiet", "absent");
  const isUnheld = on.priority === null && ["announced", "pessimized"].includes(on.state_name);
  const figures = [
    on.passed_pps !== null && `${quantity(on.passed_pps)}/s`,
    percent(on.share),
    on.weight !== null && `weight ${on.weight}`,
  ];
  const needsReason = !["announced", "unknown"].includes(on.state_name);
  const made = element(
    "td",
    "",
    badge(isUnheld ? "no router" : on.state_name),
    element("p", "quiet", figures.filter(Boolean).join(" · ")),
    needsReason && element("p", "", on.reason, on.drain && ` (${origin(on.drain, now)})`),
  );
  made.title = on.reason;
  return made;
}

/** @param {string[]} wanted */
function turnTo(wanted) {
  pages = wanted;
  next = null;
  refreshSite();
}

filter.addEventListener("input", () => turnTo([""]));
byId("site-previous").addEventListener("click", () => {
  if (pages.length > 1) turnTo(pages.slice(0, -1));
  byId("site-list").scrollIntoView();
});
byId("site-next").addEventListener("click", () => {
  if (next !== null) turnTo([...pages, next]);
  byId("site-list").scrollIntoView();
});
