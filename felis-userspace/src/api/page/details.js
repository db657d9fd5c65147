// @ts-check
// What an opened VIP shows.

import { age, badge, element, eventRow, fetchJson, keyed } from "./common.js";

/** @typedef {import("./common.js").Json} Json */
/** The last reply about a VIP. @typedef {{details?: Json, error?: Error}} Answer */

/** A browser has only six connections for a host, and the status must not wait for one. */
const MAX_REQUESTS = 3;

/** Asks about each of these VIPs, a few at a time.
 * @param {string[]} names @param {(name: string, answer: Answer) => void} onAnswer */
export async function fetchDetails(names, onAnswer) {
  const queue = names.values();
  const work = async () => {
    for (const name of queue) {
      const answer = await fetchJson(`api/v1/vips/${encodeURIComponent(name)}`).then(
        (details) => ({ details }),
        (error) => ({ error }),
      );
      onAnswer(name, answer);
    }
  };
  await Promise.all(Array.from({ length: MAX_REQUESTS }, work));
}

/** @param {string} heading @param {Element[]} rows */
const part = (heading, rows) =>
  keyed(heading, element("div", "part", element("h3", "quiet", heading), ...rows));

/** @param {string} text */
const remark = (text) => element("div", "row quiet", text);

/** The checks come with the row itself. The rest is left out unless it agrees with the row.
 * @param {Json} vip @param {string} now @param {Answer} answer */
export function detailParts(vip, now, { details, error }) {
  const rank = (/** @type {Json} */ { health_name, last_result }) =>
    ["unhealthy", "unknown", "healthy"].indexOf(health_name) + (last_result === "pass" ? 0.5 : 0);
  const checks = /** @type {Json[]} */ (vip.checks).toSorted((a, b) => rank(a) - rank(b));
  const first = part(
    "Checks",
    checks.length ? checks.map((check) => checkRow(check, now)) : [remark(vip.reason)],
  );
  const agrees = ["state_name", "neighbors"].every((key) => details?.[key] === vip[key]);
  if (!details || !agrees) {
    const why = error ? `Not known: ${error.message}` : "Asking felis…";
    return [first, part("Routes, settings and events", [remark(why)])];
  }

  const { routes, not_sent, routes_omitted, events } = details;
  const more = routes_omitted ? [remark(`and ${routes_omitted} more`)] : [];
  const past = events.toReversed().map((/** @type {Json} */ event) => eventRow(event, false));
  return [
    first,
    part("Routes", [...routes.map(routeRow), ...not_sent.map(unsentRow), ...more]),
    part("Settings", [
      settingRow({ key: "prefixes", value: details.prefixes.join(" ") }),
      ...details.settings.map(settingRow),
    ]),
    part("Recent events", past.length ? past : [remark("None is kept.")]),
  ];
}

/** @param {Json} check @param {string} now */
function checkRow(check, now) {
  const took = `${(check.last_duration_seconds * 1000).toFixed(1)} ms`;
  const row = element(
    "div",
    "row",
    badge(check.health_name),
    element("b", "", check.name),
    check.shadow && element("span", "warn", "in shadow"),
    element("span", "", check.last_detail ?? "no result yet"),
    check.last_check_at &&
      element("span", "quiet", `${took}, ${age(check.last_check_at, now)} ago`),
  );
  return keyed(`${check.shadow} ${check.name}`, row);
}

/** @param {Json} route */
function routeRow(route) {
  const attributes = [
    `via ${route.next_hop}`,
    route.as_path.length && `path ${route.as_path.join(" ")}`,
    route.med !== null && `MED ${route.med}`,
    route.local_pref !== null && `local preference ${route.local_pref}`,
    route.communities.length && `communities ${route.communities.join(" ")}`,
  ];
  return element(
    "div",
    "row",
    element("b", "", route.neighbor),
    element("span", "good", route.prefix),
    element("span", "quiet", attributes.filter(Boolean).join(", ")),
  );
}

/** @param {Json} route */
function unsentRow({ neighbor, prefix, reason }) {
  return element(
    "div",
    "row",
    element("b", "", neighbor),
    element("span", "bad", prefix),
    element("span", "quiet", `not sent: ${reason}`),
  );
}

/** @param {Json} setting */
const settingRow = ({ key, value }) =>
  element("div", "row", element("span", "quiet", key), element("span", "", value));
