// @ts-check
// The list of VIPs. A row is updated in place, so that it stays open and keeps the focus.

import { age, badge, byId, element, fill, quantity } from "./common.js";
import { detailParts, followSources } from "./details.js";
import { draw, extend, latestInWords } from "./graphs.js";

/** @typedef {import("./common.js").Json} Json */
/** @typedef {{details: HTMLDetailsElement, series?: import("./graphs.js").Series}} Row */

/** @type {Map<string, Row>} */
let rows = new Map();

/** The VIPs that somebody is looking at. */
export function namesInUse() {
  const isInUse = (/** @type {Row} */ { details }) =>
    details.open || details.contains(document.activeElement);
  return [...rows].filter(([, row]) => isInUse(row)).map(([name]) => name);
}

/** @param {Json[]} vips @param {Map<string, Json>} detailsByVip @param {Json} status @param {(name: string) => void} onOpen */
export function showVips(vips, detailsByVip, status, onOpen) {
  rows = new Map(vips.map(({ name }) => [name, rows.get(name) ?? newRow(name, onOpen)]));
  arrange(
    byId("vips"),
    [...rows.values()].map((row) => row.details),
  );
  for (const vip of vips) {
    const row = /** @type {Row} */ (rows.get(vip.name));
    showSummary(vip, row, status);
    const details = detailsByVip.get(vip.name);
    if (details || !row.details.open)
      fill(row.details.children[1], details ? detailParts(details) : []);
  }
}

/** Moves the others around the one with the focus, which it would lose if it were moved.
 * @param {HTMLElement} list @param {HTMLElement[]} wanted */
function arrange(list, wanted) {
  for (const child of [...list.children]) {
    if (!wanted.includes(/** @type {HTMLElement} */ (child))) child.remove();
  }
  if (wanted.every((row, at) => list.children[at] === row)) return;
  const focused = wanted.findIndex((row) => row.contains(document.activeElement));
  list.prepend(...wanted.slice(0, Math.max(0, focused)));
  list.append(...wanted.slice(focused + 1));
}

/** @param {string} name @param {(name: string) => void} onOpen @returns {Row} */
function newRow(name, onOpen) {
  const cells = [
    element("div", ""),
    element("div", ""),
    element("div", "why"),
    element("canvas", ""),
    element("div", "rate"),
  ];
  const parts = [
    element("summary", "", ...cells),
    element("div", "vip-details"),
    element("div", "sources"),
  ];
  const details = /** @type {HTMLDetailsElement} */ (element("details", "", ...parts));
  details.addEventListener("toggle", () => {
    followSources(name, details);
    if (details.open) onOpen(name);
  });
  return { details };
}

/** @param {Json} vip @param {Row} row @param {Json} status */
function showSummary(vip, row, status) {
  const [state, name, why, canvas, rate] = row.details.children[0].children;
  const isUnheld = vip.state_name !== "withdrawn" && vip.neighbors === 0;
  const since = element("p", "quiet since", `for ${age(vip.last_transition_at, status.now)}`);
  fill(state, [badge(isUnheld ? "no router" : vip.state_name), since]);

  const hidden = vip.prefixes.length - 2;
  const prefixes = vip.prefixes.slice(0, 2).join(" ") + (hidden > 0 ? ` +${hidden}` : "");
  fill(name, [element("b", "", vip.name), element("p", "quiet", prefixes)]);

  const isWell = vip.state_name === "announced";
  const notes = [...vip.notes, ...(vip.pending ? ["pending: new checks run in shadow"] : [])];
  fill(why, [
    element("p", isWell ? "quiet" : "", vip.reason),
    ...notes.map((note) => element("p", "warn", note)),
    ...(vip.relayed ? [element("p", "quiet", relayedInWords(vip.relayed))] : []),
    ...(vip.filter ? [element("p", "quiet", filterInWords(vip))] : []),
  ]);

  // One that the list lacks comes from another request, with no time for its counters.
  const isCounted = vip.traffic && !status.totals.blind_spot && status.vips.includes(vip);
  const reading = { at: status.uptime_seconds, basis: vip.prefixes.join(), traffic: vip.traffic };
  row.series = isCounted ? extend(row.series, reading) : undefined;
  draw(/** @type {HTMLCanvasElement} */ (canvas), row.series, "packets", false);
  fill(
    rate,
    status.vips.includes(vip)
      ? latestInWords(row.series, "packets", true)
      : [element("span", "quiet", "no longer on this list")],
  );
}

/** @param {Json} relayed */
function relayedInWords({ out_packets, in_packets }) {
  return `keeps connections: ${quantity(out_packets)} packets relayed out, ${quantity(in_packets)} in`;
}

/** @param {Json} vip */
function filterInWords({ filter, filtered }) {
  const rules = [
    filter.allow && `allows ${filter.allow.join(", ")}`,
    filter.per_source_pps && `${filter.per_source_pps}/s a source`,
  ];
  const counts = filtered
    ? `; filtered ${quantity(filtered.port_packets)} by port, ${quantity(filtered.rate_packets)} by rate`
    : "";
  return rules.filter(Boolean).join("; ") + counts;
}
