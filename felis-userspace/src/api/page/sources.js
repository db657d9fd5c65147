// @ts-check
// Who sends to an opened VIP.

import { element, fetchJson, fill, keyed, pause, quantity } from "./common.js";

/** @typedef {import("./common.js").Json} Json */

/** The heading and the list of each way of grouping. @type {Record<string, [string, string]>} */
const GROUPINGS = {
  address: ["Busiest sources", "sources"],
  network: ["Busiest networks", "networks"],
  source_port: ["Busiest source ports", "source_ports"],
};

/** @type {Promise<unknown>} */
let lastTurn = Promise.resolve();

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
    const [heading, list] = GROUPINGS[found.by];
    const senders = /** @type {Json[]} */ (found[list]);
    return [
      ...senders.filter(({ remedy }) => remedy).map(remedyLine),
      keyed("from", sharesTable(heading, senders)),
      keyed("to", sharesTable("To", found.ports)),
    ];
  } catch (error) {
    return [element("p", "quiet", `No sources: ${/** @type {Error} */ (error).message}`)];
  }
}

/** @param {Json} share */
const remedyLine = ({ name, remedy }) =>
  keyed(name, element("p", "", `To stop ${name}: `, element("code", "", remedy)));

/** @param {string} heading @param {Json[]} shares */
function sharesTable(heading, shares) {
  const cell = (/** @type {number} */ rate, /** @type {string} */ colour) =>
    element("td", rate ? colour : "quiet", quantity(Math.ceil(rate)));
  const headings = [heading, "passed/s", "dropped/s", "filtered/s"];
  const lines = shares.map(({ name, passed_pps, dropped_pps, filtered_pps }) => {
    const rates = [
      cell(passed_pps, "good"),
      cell(dropped_pps - filtered_pps, "bad"),
      cell(filtered_pps, "warn"),
    ];
    return keyed(name, element("tr", "", element("td", "", name), ...rates));
  });
  const top = element("tr", "", ...headings.map((text) => element("th", "quiet", text)));
  return element("table", "", top, ...lines);
}
