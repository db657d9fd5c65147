// @ts-check
// Rates, from counters and the daemon's own times. Where a rate is not known there is a gap.

import { element, quantity, TIMEOUT_SECONDS } from "./common.js";

/** @typedef {import("./common.js").Json} Json */
/** @typedef {"passed" | "dropped" | "filtered" | "relayed"} Kind */
/** @typedef {Record<`${Kind}_${"packets" | "bytes"}`, number>} Traffic */
/** `basis` changes when the counters are no longer those of the same things.
 * @typedef {{at: number, basis: string, traffic: Traffic}} Reading */
/** @typedef {{from: number, to: number, rate: Traffic}} Stretch */
/** @typedef {{last: Reading, stretches: Stretch[]}} Series */

/** What may become of a packet, each with its colour. Only a withdrawal drops one.
 * @type {[Kind, string][]} */
const KINDS = [
  ["passed", "good"],
  ["dropped", "bad"],
  ["filtered", "warn"],
  ["relayed", "other"],
];
const SECONDS_SHOWN = 60;
/** Readings that are further apart than the slowest replies say nothing of when the packets came. */
const MAX_STRETCH = 2 * TIMEOUT_SECONDS;
const MIN_STRETCH = 0.5;

/** The counters of a VIP, or of all. @param {Json} counted @returns {Traffic} */
export const trafficOf = ({ traffic, diverted }) => ({
  filtered_packets: 0,
  filtered_bytes: 0,
  relayed_packets: 0,
  relayed_bytes: 0,
  ...traffic,
  ...diverted,
});

/** @param {Series | undefined} series @param {Reading} reading @returns {Series} */
export function extend(series, reading) {
  // Uptime goes back at a restart.
  if (!series || reading.at < series.last.at) return { last: reading, stretches: [] };
  const { last } = series;
  const seconds = reading.at - last.at;
  if (seconds < MIN_STRETCH) return series;

  const keys = /** @type {(keyof Traffic)[]} */ (Object.keys(reading.traffic));
  const rates = keys.map((key) => [key, (reading.traffic[key] - last.traffic[key]) / seconds]);
  const rate = /** @type {Traffic} */ (Object.fromEntries(rates));
  const stretches = series.stretches.filter(({ to }) => to > reading.at - SECONDS_SHOWN);
  const isComparable = reading.basis === last.basis && keys.every((key) => rate[key] >= 0);
  if (isComparable && seconds <= MAX_STRETCH) {
    stretches.push({ from: last.at, to: reading.at, rate });
  }
  return { last: reading, stretches };
}

/** @param {Stretch[]} stretches @returns {Stretch[][]} */
function unbrokenRuns(stretches) {
  /** @type {Stretch[][]} */
  const runs = [];
  for (const stretch of stretches) {
    const run = runs.at(-1);
    if (run?.at(-1)?.to === stretch.from) run.push(stretch);
    else runs.push([stretch]);
  }
  return runs;
}

/** @param {HTMLCanvasElement} canvas @param {Series | undefined} series
 * @param {"packets" | "bytes"} unit @param {boolean} hasScale */
export function draw(canvas, series, unit, hasScale) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  if (!series) return;
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  const style = getComputedStyle(document.body);
  const values = series.stretches.flatMap(({ rate }) =>
    KINDS.map(([kind]) => value(rate, kind, unit)),
  );
  const peak = Math.max(1, ...values);
  const top = hasScale ? 18 : 2;
  pen.scale(devicePixelRatio, devicePixelRatio);
  if (hasScale) {
    pen.fillStyle = style.getPropertyValue("--quiet");
    pen.font = "11px system-ui";
    pen.fillText(quantity(peak), 0, top - 4);
    pen.fillStyle = style.getPropertyValue("--line");
    pen.fillRect(0, top, width, 1);
  }

  const x = (/** @type {number} */ at) => width * (1 - (series.last.at - at) / SECONDS_SHOWN);
  const y = (/** @type {number} */ rate) => height - 1 - (rate / peak) * (height - 1 - top);
  for (const [kind, colour] of KINDS) {
    pen.strokeStyle = style.getPropertyValue(`--${colour}`);
    pen.fillStyle = pen.strokeStyle;
    pen.lineWidth = 1.5;
    for (const run of unbrokenRuns(series.stretches)) {
      // A known zero is a line, which tells it from a gap.
      if (kind !== "passed" && !run.some(({ rate }) => value(rate, kind, unit))) continue;
      pen.beginPath();
      pen.lineTo(x(run[0].from), y(value(run[0].rate, kind, unit)));
      for (const { to, rate } of run) pen.lineTo(x(to), y(value(rate, kind, unit)));
      pen.globalAlpha = 1;
      pen.stroke();
      pen.lineTo(x(run[run.length - 1].to), height);
      pen.lineTo(x(run[0].from), height);
      pen.globalAlpha = 0.13;
      pen.fill();
    }
  }
}

/** @param {Traffic} rate @param {Kind} kind @param {"packets" | "bytes"} unit */
const value = (rate, kind, unit) => rate[`${kind}_${unit}`] * (unit === "bytes" ? 8 : 1);

/** @param {Series | undefined} series @param {"packets" | "bytes"} unit @param {boolean} isBrief */
export function latestInWords(series, unit, isBrief) {
  if (!series) return [element("span", "quiet", "not counted")];
  const latest = series.stretches.at(-1);
  if (latest?.to !== series.last.at) return [element("span", "quiet", "measuring")];
  const isShown = (/** @type {Kind} */ kind) =>
    value(latest.rate, kind, unit) > 0 || (!isBrief && kind === "dropped");
  const others = KINDS.slice(1).filter(([kind]) => isShown(kind));
  const kinds = isBrief && others.length && !isShown("passed") ? others : [KINDS[0], ...others];
  return kinds.map(([kind, colour]) =>
    element("span", colour, ` ${quantity(value(latest.rate, kind, unit))} ${kind}`),
  );
}
