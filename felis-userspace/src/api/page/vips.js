// @ts-check
// The list of VIPs. A row is updated in place, so that it stays open and keeps the focus.

import { age, arrange, badge, byId, element, fill, quantity, someOf } from "./common.js";
import { detailParts, fetchDetails } from "./details.js";
import { draw, extend, latestInWords, trafficOf } from "./graphs.js";
import { followSources } from "./sources.js";

/** @typedef {import("./common.js").Json} Json */
/** `vip` is its entry in the list, until a change of state takes it off.
 * @typedef {{details: HTMLDetailsElement, sources: Element,
 *   answer: import("./details.js").Answer, vip?: Json,
 *   series?: import("./graphs.js").Series}} Row */

const NOT_FOUND = 404;

/** @type {Map<string, Row>} */
let rows = new Map();
/** The daemon's time at the last status. */
let now = "";

/** Whether somebody is looking at it. @param {Row} row */
const isInUse = ({ details }) => details.open || details.contains(document.activeElement);

/** Renews what the rows that are in use show beyond the list. @param {string[]} names */
export function refreshDetails(names = [...rows.keys()]) {
  const wanted = names.filter((name) => {
    const row = rows.get(name);
    return row && isInUse(row);
  });
  return fetchDetails(wanted, (name, answer) => {
    const row = rows.get(name);
    if (!row) return;
    row.answer = answer;
    showRow(name, row);
  });
}

/** @param {Json} status @param {boolean} isSameList */
export function showVips(status, isSameList) {
  const listed = new Map(/** @type {Json[]} */ (status.vips).map((vip) => [vip.name, vip]));
  // A row that is in use stays when a change of state takes it off the list.
  const kept = [...rows].filter(
    ([name, row]) =>
      isSameList && !listed.has(name) && isInUse(row) && row.answer.error?.cause !== NOT_FOUND,
  );
  const names = [...kept.map(([name]) => name), ...listed.keys()];
  rows = new Map(names.map((name) => [name, rows.get(name) ?? newRow(name)]));
  now = status.now;
  arrange(
    byId("vips"),
    [...rows.values()].map((row) => row.details),
  );

  for (const [name, row] of rows) {
    const vip = listed.get(name);
    if (row.vip?.state_name !== vip?.state_name) fill(row.sources, []);
    if (!isInUse(row) || (row.vip && !vip)) row.answer = {};
    row.vip = vip;
    const at = status.uptime_seconds;
    row.series =
      vip?.traffic && !status.totals.blind_spot
        ? extend(row.series, { at, basis: vip.prefixes.join(), traffic: trafficOf(vip) })
        : undefined;
    showRow(name, row);
  }
}

/** @param {string} name @returns {Row} */
function newRow(name) {
  const cells = [
    element("div", ""),
    element("div", ""),
    element("div", "why"),
    element("canvas", ""),
    element("div", "rate"),
  ];
  const sources = element("div", "sources");
  const parts = [element("summary", "", ...cells), element("div", "vip-details"), sources];
  const details = /** @type {HTMLDetailsElement} */ (element("details", "", ...parts));
  const row = { details, sources, answer: {} };
  details.addEventListener("toggle", () => {
    followSources(name, details);
    showRow(name, row);
    refreshDetails([name]);
  });
  return row;
}

/** @param {string} name @param {Row} row */
function showRow(name, row) {
  const [summary, parts] = row.details.children;
  const [state, title, why, canvas, rate] = summary.children;
  draw(/** @type {HTMLCanvasElement} */ (canvas), row.series, "packets", false);
  const absent = [element("span", "quiet", "no longer on this list")];
  fill(rate, row.vip ? latestInWords(row.series, "packets", true) : absent);

  const vip = row.vip ?? row.answer.details;
  if (!vip) {
    fill(state, [badge("unknown")]);
    fill(why, [element("p", "quiet", row.answer.error?.message ?? "Asking felis…")]);
    return fill(parts, []);
  }
  const hidden = vip.prefixes.length - 2;
  const prefixes = vip.prefixes.slice(0, 2).join(" ") + (hidden > 0 ? ` +${hidden}` : "");
  const since = age(vip.unheld_since ?? vip.last_transition_at, now);
  fill(state, [stateBadge(vip), element("p", "quiet since", `for ${since}`)]);
  fill(title, [element("b", "", name), element("p", "quiet", prefixes)]);
  fill(why, explanation(vip));
  fill(parts, row.details.open ? detailParts(vip, now, row.answer) : []);
}

/** It is green only if nothing is amiss. @param {Json} vip */
function stateBadge({ state_name, categories }) {
  if (categories.includes("no_router")) return badge("no router");
  if (categories.includes(state_name)) return badge(state_name);
  return element("span", "badge warn", state_name);
}

/** @param {Json} vip */
function explanation(vip) {
  const notes = [
    vip.categories.includes("flooded") && "flooded: over 1,000 packets a second are filtered",
    ...vip.notes,
    vip.pending && "pending: new checks run in shadow",
  ];
  const remarks = [
    vip.relayed && relayedInWords(vip.relayed),
    vip.filter && rulesInWords(vip.filter),
    vip.filtered && filteredInWords(vip.filtered),
  ];
  return [
    element("p", vip.state_name === "announced" ? "quiet" : "", vip.reason),
    ...notes.filter(Boolean).map((note) => element("p", "warn", note)),
    ...remarks.filter(Boolean).map((remark) => element("p", "quiet", remark)),
  ];
}

/** @param {Json} relayed */
function relayedInWords({ out_packets, in_packets }) {
  return `keeps connections: ${quantity(out_packets)} packets relayed out, ${quantity(in_packets)} in`;
}

/** @param {Json} filter */
function rulesInWords(filter) {
  const rules = [
    filter.allow && `allows ${filter.allow.join(", ")}`,
    filter.per_source_pps && `${filter.per_source_pps}/s a source`,
    filter.deny_count && `denies ${someOf(filter.deny.slice(0, 2), filter.deny_count)}`,
    filter.trust_count && `trusts ${someOf(filter.trust.slice(0, 2), filter.trust_count)}`,
    filter.deny_source_ports.length && `denies source ports ${filter.deny_source_ports.join(", ")}`,
    filter.fragments === "drop" && "filters fragments",
  ];
  return rules.filter(Boolean).join("; ");
}

/** @param {Json} filtered */
function filteredInWords(filtered) {
  const reasons = [
    [filtered.source_packets, "by source"],
    [filtered.source_port_packets, "by source port"],
    [filtered.fragment_packets, "as fragments"],
    [filtered.port_packets, "by port"],
    [filtered.rate_packets, "by rate"],
  ];
  const counts = reasons.filter(([count]) => count);
  const words = counts.map(([count, reason]) => `${quantity(count)} ${reason}`);
  return words.length ? `filtered so far: ${words.join(", ")}` : "";
}
