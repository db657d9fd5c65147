// @ts-check
// What an opened VIP shows.

import { age, badge, element, eventRow, fetchJson, fill, pause, quantity } from "./common.js";

/** @typedef {import("./common.js").Json} Json */

/** @type {Promise<unknown>} */
let lastTurn = Promise.resolve();

/** @param {string} heading @param {Element[]} rows */
const part = (heading, rows) => element("div", "part", element("h3", "quiet", heading), ...rows);

/** @param {Json} details */
export function detailParts(details) {
  const { now, routes, not_sent, routes_omitted, events } = details;
  const more = routes_omitted ? [element("div", "row quiet", `and ${routes_omitted} more`)] : [];
  const past = events.toReversed().map((/** @type {Json} */ event) => eventRow(event, false));
  return [
    part(
      "Checks",
      details.checks.length
        ? details.checks.map((/** @type {Json} */ check) => checkRow(check, now))
        : [element("div", "row quiet", details.reason)],
    ),
    part("Routes", [...routes.map(routeRow), ...not_sent.map(unsentRow), ...more]),
    part("Settings", [
      settingRow({ key: "prefixes", value: details.prefixes.join(" ") }),
      ...details.settings.map(settingRow),
    ]),
    part("Recent events", past.length ? past : [element("div", "row quiet", "None is kept.")]),
  ];
}

/** @param {Json} check @param {string} now */
function checkRow(check, now) {
  const took = `${(check.last_duration_seconds * 1000).toFixed(1)} ms`;
  return element(
    "div",
    "row",
    badge(check.health_name),
    element("b", "", check.name),
    check.shadow && element("span", "warn", "in shadow"),
    element("span", "", check.last_detail ?? "no result yet"),
    check.last_check_at &&
      element("span", "quiet", `${took}, ${age(check.last_check_at, now)} ago`),
  );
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

/** Has the daemon sample for as long as the row is open.
 * @param {string} name @param {HTMLDetailsElement} row */
export async function followSources(name, row) {
  const place = /** @type {Element} */ (row.querySelector(".sources"));
  if (row.dataset.following) return;
  row.dataset.following = "yes";
  while (row.open && row.isConnected) {
    if (!document.hidden) fill(place, await takingTurns(() => sourcesOf(name)));
    await pause(1);
  }
  delete row.dataset.following;
  fill(place, []);
}

/** Each answer takes a second, and a browser has only six connections for a host.
 * @template T @param {() => Promise<T>} work */
function takingTurns(work) {
  const result = lastTurn.then(work);
  lastTurn = result;
  return result;
}

/** @param {string} name */
async function sourcesOf(name) {
  try {
    const found = await fetchJson(`api/v1/sources?${new URLSearchParams({ vip: name })}`);
    if (!found.samples) return [element("p", "quiet", found.blind_spot ?? "No packets just now.")];
    return [sharesTable("Busiest sources", found.sources), sharesTable("To", found.ports)];
  } catch (error) {
    return [element("p", "quiet", `No sources: ${/** @type {Error} */ (error).message}`)];
  }
}

/** @param {string} heading @param {Json[]} shares */
function sharesTable(heading, shares) {
  const rate = (/** @type {number} */ value) => quantity(Math.ceil(value));
  const headings = [heading, "passed/s", "dropped/s"].map((text) => element("th", "quiet", text));
  const lines = shares.map(({ name, passed_pps, dropped_pps }) =>
    element(
      "tr",
      "",
      element("td", "", name),
      element("td", passed_pps ? "good" : "quiet", rate(passed_pps)),
      element("td", dropped_pps ? "bad" : "quiet", rate(dropped_pps)),
    ),
  );
  return element("table", "", element("tr", "", ...headings), ...lines);
}
