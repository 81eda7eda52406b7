// The report, the state of the page, and small helpers. Strings reach the page only as text nodes.
"use strict";

const report = JSON.parse(document.getElementById("report").textContent);
const STAGES = ["captured", "simplified", "planned", "emitted"];

const state = {
  before: { ...report.view.before },
  after: { ...report.view.after },
  search: report.view.module ?? "",
  rewrite: report.view.rewrite ?? "",
  fold: report.view.fold,
  /** The node that the figures are about. */
  selected: null,
  /** Modules that the reader has opened or closed, by path; `all` stands for the others. */
  open: new Map(),
  all: null,
};

const byId = (id) => document.getElementById(id);
const isPerRank = (side) => STAGES.indexOf(side.stage) >= 2;
/** What one side's options made of a node. The JSON calls these reports `fates`. */
const reportOf = (node, side = state.after) => node.fates[side.variant];
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const titleOf = (node) => node.module || node.name;

function codeOf(node, side) {
  const numbers = reportOf(node, side).code[side.stage][isPerRank(side) ? side.rank : 0];
  return numbers.map((number) => report.lines[number]);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function inBytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let power = 0;
  for (; count >= 999.5 && power < units.length - 1; power++) count /= 1024;
  return `${Number(count.toPrecision(3))} ${units[power]}`;
}

/** The style sheet gives a colour to each first word of a rewrite. */
const kindOf = (rewrite) => `kind-${rewrite.split(/[ -]/)[0]}`;

const badge = (rewrite) => html("span", { class: `badge ${kindOf(rewrite)}` }, rewrite);
