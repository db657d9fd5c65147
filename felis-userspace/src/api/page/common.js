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
  flooded: "warn",
};
export const TIMEOUT_SECONDS = 4;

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

/** Tells `fill` which of a list's elements this is, wherever it has moved to.
 * @param {string} key @param {HTMLElement} made */
export function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

/** @param {Node} node @param {number} position */
const keyOf = (node, position) =>
  `${node.nodeName} ${(node instanceof HTMLElement && node.dataset.key) || position}`;

/** Gives `parent` these children by changing only what differs, so that whatever stays keeps its
 * scroll position, focus and selection.
 * @param {Node} parent @param {Node[]} children */
export function fill(parent, children) {
  const old = new Map([...parent.childNodes].map((node, at) => [keyOf(node, at), node]));
  const wanted = children.map((child, at) => {
    const same = old.get(keyOf(child, at));
    old.delete(keyOf(child, at));
    return same ? update(same, child) : child;
  });
  arrange(parent, wanted);
}

/** @param {Node} node @param {Node} model */
function update(node, model) {
  if (node.isEqualNode(model)) return node;
  if (node instanceof Element && model instanceof Element) {
    for (const { name } of [...node.attributes]) {
      if (!model.hasAttribute(name)) node.removeAttribute(name);
    }
    for (const { name, value } of model.attributes) node.setAttribute(name, value);
    fill(node, [...model.childNodes]);
  } else {
    node.nodeValue = model.nodeValue;
  }
  return node;
}

/** Moves the others around the one with the focus or the selection, which it would lose if it were
 * moved.
 * @param {Node} parent @param {Node[]} wanted */
export function arrange(parent, wanted) {
  const stays = new Set(wanted);
  for (const child of [...parent.childNodes]) {
    if (!stays.has(child)) child.remove();
  }
  const holder = (/** @type {Node | null | undefined} */ inner) =>
    wanted.find((child) => inner && child.contains(inner));
  const anchor = holder(document.activeElement) ?? holder(getSelection()?.anchorNode);
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next || child === anchor) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Three or four digits with an SI prefix: 950, 1.2k, 14.9M. @param {number} value */
export function quantity(value) {
  if (value < 999.5) return value.toFixed(0);
  let power = 1;
  while (power < 4 && value / 1000 ** power >= 999.95) power++;
  return (value / 1000 ** power).toFixed(1) + " kMGT"[power];
}

/** The first few names, and how many more there are.
 * @param {string[]} first @param {number} count */
export const someOf = (first, count) =>
  first.join(", ") + (count > first.length ? ` and ${count - first.length} more` : "");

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

/** Swedish writes a date as ISO 8601 does. @param {string} time */
const dateAndTime = (time) => new Date(time).toLocaleString("sv");

/** @param {Json} event @param {boolean} withSubject */
export function eventRow(event, withSubject) {
  const subject = withSubject && event.subject && element("b", "", `${event.subject} `);
  const time = element("time", "", dateAndTime(event.at));
  time.title = event.at;
  const words = element("span", "", subject, event.message);
  return keyed(`event ${event.id}`, element("div", "row event", time, words));
}

/** @param {number} seconds */
export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/** An error is for people to read. If felis has refused, its cause is the status.
 * @param {string} path @returns {Promise<Json>} */
export async function fetchJson(path) {
  const signal = AbortSignal.timeout(TIMEOUT_SECONDS * 1000);
  const explain = () => {
    throw new Error(signal.aborted ? "it is too slow, or cut off" : "it cannot be reached");
  };
  const response = await fetch(path, { signal }).catch(explain);
  if (response.ok) return response.json().catch(explain);
  const refusal = await response.json().catch(() => ({}));
  const reason = refusal.error ?? `something answers with status ${response.status}`;
  throw new Error(reason, { cause: refusal.error && response.status });
}
