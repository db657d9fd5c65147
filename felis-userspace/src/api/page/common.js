// @ts-check
// Everything from the daemon reaches the page as a text node. The content security policy forbids
// any other way.

/** @typedef {Record<string, any>} Json */

/** @type {Record<string, string>} */
const TONES = {
  announced: "good",
  healthy: "good",
  established: "good",
  up: "good",
  attached: "good",
  ready: "good",
  pessimized: "warn",
  pending: "warn",
  drained: "warn",
  unknown: "warn",
};
const PATIENCE_SECONDS = 4;

/** @param {string} word */
export const tone = (word) => TONES[word] ?? "bad";

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} tag @param {string} className @param {...(Node | string | false | null | undefined)} children */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
  return made;
}

/** @param {string} word */
export const badge = (word) => element("span", `badge ${tone(word)}`, word);

/** Leaves what has not changed alone, so that text stays selected.
 * @param {Element} parent @param {Element[]} children */
export function fill(parent, children) {
  for (const [at, child] of children.entries()) {
    const old = parent.children[at];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  }
  while (parent.children.length > children.length) parent.lastElementChild?.remove();
}

/** @param {number} value */
export function quantity(value) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return power ? (value / 1000 ** power).toFixed(1) + " kMGT"[power] : value.toFixed(0);
}

/** @param {number} seconds */
export function duration(seconds) {
  const units = /** @type {const} */ ([
    [86400, "d"],
    [3600, "h"],
    [60, "m"],
  ]);
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [1, "s"];
  return Math.floor(Math.max(0, seconds) / size) + unit;
}

/** Both are the daemon's times: the browser's clock may be wrong.
 * @param {string} time @param {string} now */
export const age = (time, now) => duration((Date.parse(now) - Date.parse(time)) / 1000);

/** @param {string} time */
export const timeOfDay = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });

/** @param {Json} event @param {boolean} withSubject */
export function eventRow(event, withSubject) {
  const subject = withSubject && event.subject && element("b", "", `${event.subject} `);
  const time = element("time", "", timeOfDay(event.at));
  time.title = event.at;
  return element("div", "row event", time, element("span", "", subject, event.message));
}

/** @param {number} seconds */
export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/** Its errors are for people to read. @param {string} path @returns {Promise<Json>} */
export async function fetchJson(path) {
  const signal = AbortSignal.timeout(PATIENCE_SECONDS * 1000);
  const explain = () => {
    throw new Error(signal.aborted ? "it is too slow, or cut off" : "it cannot be reached");
  };
  const response = await fetch(path, { signal }).catch(explain);
  if (response.ok) return response.json().catch(explain);
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.error ?? `something answers with status ${response.status}`);
}
