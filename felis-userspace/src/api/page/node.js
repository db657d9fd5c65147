// @ts-check
// All that is about the node as a whole.

import {
  age,
  badge,
  byId,
  element,
  eventRow,
  fill,
  keyed,
  quantity,
  someOf,
  tone,
} from "./common.js";
import { draw, extend, latestInWords, trafficOf } from "./graphs.js";

/** @typedef {import("./common.js").Json} Json */

/** @type {import("./graphs.js").Series | undefined} */
let series;

/** @param {Json} status @param {Json[]} events @param {Json | undefined} blocks */
export function showNode(status, events, blocks) {
  byId("host").textContent = status.hostname;
  byId("identity").textContent =
    `AS ${status.asn} · ${status.router_id} · version ${status.version} · generation ${status.config.generation}`;
  fill(byId("ready"), [badge(status.not_ready.length ? "not ready" : "ready")]);
  const others = banners(status).map(([tone, text]) => element("p", `banner ${tone}`, text));
  fill(byId("banners"), [...vipBanners(status), ...others]);
  showGraphs(status);
  fill(
    byId("peers"),
    worstFirst(status.peers).map((peer) => peerRow(peer, status.now)),
  );
  const links = status.interfaces.map(linkRow);
  fill(
    byId("interfaces"),
    links.length ? links : [element("div", "row quiet", "The filter is on no interface.")],
  );
  fill(byId("site"), status.site ? siteParts(status.site) : []);
  fill(byId("blocks"), blocks?.total ? blockParts(blocks) : []);
  fill(
    byId("events"),
    events.toReversed().map((event) => eventRow(event, true)),
  );
}

/** @param {Json} status */
function showGraphs({ totals, uptime_seconds }) {
  const reading = { at: uptime_seconds, basis: totals.counted, traffic: trafficOf(totals) };
  series = totals.traffic && !totals.blind_spot ? extend(series, reading) : undefined;
  for (const [id, unit] of /** @type {const} */ ([
    ["packets", "packets"],
    ["bits", "bytes"],
  ])) {
    draw(/** @type {HTMLCanvasElement} */ (byId(id)), series, unit, true);
    fill(byId(`${id}-now`), latestInWords(series, unit, false));
  }
}

/** One for each category of VIPs that needs somebody's attention. @param {Json} status */
function vipBanners({ totals, drains }) {
  const all = totals.announced + totals.pessimized + totals.withdrawn;
  const headings = [
    ["withdrawn", "bad", "Withdrawn"],
    ["no_router", "bad", "Held by no router"],
    ["on_change_failed", "bad", "on_change has failed"],
    ["flooded", "warn", "Flooded"],
    ...(drains.node ? [] : [["pessimized", "warn", "Pessimized"]]),
  ];
  return headings.flatMap(([category, colour, heading]) => {
    const { count, names } = totals.categories[category] ?? {};
    if (!count) return [];
    const words = `${heading}, ${count} of ${all} VIPs: ${someOf(names, count)}`;
    const button = element("button", "", "Show");
    button.dataset.show = category;
    return keyed(category, element("p", `banner ${colour}`, element("span", "", words), button));
  });
}

/** @param {Json} status @returns {string[][]} */
function banners({ not_ready, warnings, drains, config, kubernetes, now }) {
  const { node } = drains;
  const refused = kubernetes?.refused ?? [];
  const all = [
    ...not_ready.map((/** @type {string} */ reason) => ["bad", `Not ready: ${reason}`]),
    ...warnings.map((/** @type {string} */ warning) => ["warn", `Warning: ${warning}`]),
    node && [
      "warn",
      `This node has been drained${node.withdraw ? " and withdrawn" : ""} for ${age(node.since, now)}${node.reason ? `: ${node.reason}` : ""}`,
    ],
    drains.weights?.node && ["warn", `This node's weights are at ${drains.weights.node}%.`],
    kubernetes?.cordoned && ["warn", "This node is cordoned, and so drained."],
    ...refused
      .slice(0, 3)
      .map((/** @type {Json} */ { service, reason }) => ["warn", `Refused ${service}: ${reason}`]),
    refused.length > 3 && [
      "warn",
      `${refused.length - 3} more Services are refused; see felis status.`,
    ],
    config.last_reload?.error && [
      "bad",
      `Last reload ${config.last_reload.outcome}: ${config.last_reload.error}`,
    ],
    config.file_notice && ["warn", config.file_notice],
  ];
  return all.filter(Boolean);
}

/** The list scrolls, and must not hide one that is down. @param {Json[]} peers */
function worstFirst(peers) {
  const rank = (/** @type {Json} */ { negotiated, bfd }) =>
    negotiated ? 1 + Number(!bfd || bfd.state === "up") : 0;
  return peers.toSorted((a, b) => rank(a) - rank(b));
}

/** @param {Json} peer @param {string} now */
function peerRow(peer, now) {
  const { bfd } = peer;
  const aboutBfd =
    bfd && bfd.state !== "up" && (bfd.hint ?? bfd.last_error ?? "it has not come up yet");
  const row = element(
    "div",
    "row",
    badge(peer.session_state),
    element("b", "", peer.name),
    element(
      "span",
      "quiet",
      `${peer.address}, AS ${peer.peer_asn || "external"}, ${peer.routes_advertised} sent, for ${age(peer.since, now)}`,
    ),
    bfd && element("span", tone(bfd.state), `BFD ${bfd.state}`, aboutBfd && `: ${aboutBfd}`),
    !peer.negotiated && peer.last_error && element("p", "", peer.last_error),
    peer.hint && element("p", "warn", peer.hint),
  );
  return keyed(peer.name, row);
}

/** @param {Json} link */
function linkRow(link) {
  return element(
    "div",
    "row",
    badge(link.attached ? "attached" : "detached"),
    element("b", "", link.name),
    element(
      "span",
      link.up ? "quiet" : "bad",
      `${link.mode} mode, link ${link.up ? "up" : "down"}`,
    ),
    link.detail && element("p", "", link.detail),
  );
}

/** @param {Json} site */
function siteParts(site) {
  const nodes = site.nodes.map((/** @type {Json} */ node) =>
    element(
      "div",
      "row",
      badge(node.up ? "up" : "down"),
      element("b", "", node.address),
      element("span", "quiet", node.relaying ? `can relay, MTU ${node.mtu}` : "cannot relay"),
      node.problem && element("p", "", node.problem),
    ),
  );
  const notice = site.problem ?? site.mtu_notice;
  if (notice) nodes.push(element("div", "row quiet", notice));
  return [element("h2", "", "Other nodes"), element("div", "card", ...nodes)];
}

/** @param {Json} list */
function blockParts({ blocks, total, now }) {
  const rows = blocks.map((/** @type {Json} */ block) => {
    const facts = [
      block.vip ?? "all VIPs",
      block.dropped_packets !== null && `${quantity(block.dropped_packets)} filtered`,
      block.until ? `${age(now, block.until)} left` : "for ever",
      block.by && `by ${block.by}`,
    ];
    const words = element("span", "quiet", facts.filter(Boolean).join(", "));
    const row = element("div", "row", element("b", "", block.prefix), words, block.reason);
    return keyed(`${block.prefix} ${block.vip}`, row);
  });
  if (total > blocks.length) {
    rows.push(element("div", "row quiet", `and ${total - blocks.length} more; see felis blocks`));
  }
  return [element("h2", "", "Blocks"), element("div", "card", ...rows)];
}
