// The report, and small helpers. Strings reach the page only as text nodes.
"use strict";

const STAGES = ["captured", "simplified", "planned", "emitted", "compiled"];
const SIDES = ["before", "after"];

const byId = (id) => document.getElementById(id);
const parsed = {};
const dataBlock = (name) => (parsed[name] ??= JSON.parse(byId(`data-${name}`).textContent));

const report = dataBlock("report");
for (const node of report.nodes) node.fates = node.fates.map((number) => report.fates[number]);

const isPerRank = (side) => STAGES.indexOf(side.stage) >= 2;
/** What one side's options made of a node. The JSON calls these reports `fates`. */
const reportOf = (node, side) => node.fates[side.variant];
const isWrong = (node) => node.fates.some((each) => each.wrong);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const ranksText = (ranks) => `${ranks.length > 1 ? "ranks" : "rank"} ${ranks.join(", ")}`;
const titleOf = (node) => node.module || node.name;

function codeOf(node, side) {
  const { lines, code } = dataBlock(side.stage);
  return code[node.index][side.variant][isPerRank(side) ? side.rank : 0].map((n) => lines[n]);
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

const button = (id, onclick, attributes, ...children) =>
  html("button", { id, type: "button", onclick, ...attributes }, ...children);

/** The attributes by which any element answers the mouse and the keyboard as a button does. */
const pressable = (id, act) => ({
  id,
  tabindex: 0,
  onclick: act,
  onkeydown: (event) => {
    if (event.target !== event.currentTarget || !["Enter", " "].includes(event.key)) return;
    event.preventDefault();
    act();
  },
});

/** It rounds as Python does, so that the page and the text agree. */
const THREE_DIGITS = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  roundingMode: "halfEven",
});

function inBytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let power = 0;
  for (; count >= 999.5 && power < units.length - 1; power++) count /= 1024;
  return `${THREE_DIGITS.format(count)} ${units[power]}`;
}

/** The style sheet gives a colour to each first word of a rewrite. */
const kindOf = (rewrite) => `kind-${rewrite.split(/[ -]/)[0]}`;

const badge = (rewrite) =>
  html("span", { class: `badge ${kindOf(rewrite)}`, title: report.legend[rewrite] ?? "" }, rewrite);
