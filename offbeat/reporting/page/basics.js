"use strict";
// Text enters the page only as text nodes, through these helpers.

const data = JSON.parse(document.getElementById("data").textContent);
const runs = data.runs;
const isComparison = runs.length > 1;
const colour = (index) => `var(--c${index % 8})`;
// Neighbours differ in both colour and dashes, and no two of 32 runs have the same of each.
const DASHES = ["none", "6 4", "1 4", "9 4 1 4"];
runs.forEach((run, index) =>
  Object.assign(run, { index, colour: colour(index), dashes: DASHES[(index + (index >> 3)) % 4] }));

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}

const el = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const dot = (paint) => el("span", { class: "dot", style: `background:${paint}` });
const soft = (text) => el("p", { class: "soft small" }, text);
const swatch = ({ colour, dashes = "none" }) =>
  svg("svg", { class: "swatch", viewBox: "0 0 26 8", "aria-hidden": true },
    svg("path", { d: "M1,4H25", style: `stroke:${colour}`, "stroke-dasharray": dashes }));
const runLabel = (run) => el("span", {}, swatch(run), run.name);
const legend = (items) =>
  el("div", { class: "legend" }, items.map(([paint, text]) => el("span", {}, dot(paint), text)));

// In a narrow window each row becomes a block, in which a cell shows its column's name.
function table(header, rows) {
  const names = header.map((cell) => cell.textContent ?? cell);
  const row = (tag, cells) =>
    el("tr", {}, cells.map((cell, place) => el(tag, { "data-column": names[place] }, cell)));
  const body = el("table", {}, row("th", header), rows.map((cells) => row("td", cells)));
  return el("div", { class: "card scrolls stacks", tabindex: 0 }, body);
}

function select(label, options, onChange) {
  const choices = options.map(([value, text]) => el("option", { value }, text));
  const node = el("select", { "aria-label": label }, choices);
  node.onchange = onChange;
  return node;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

// Three digits, or more where those would pass a value such as 1.0004 off as a whole number.
function number(value, digits = 3) {
  if (value === null || value === undefined || Number.isNaN(value)) return "–";
  const size = Math.abs(value);
  if (size >= 1e4 && digits === 3) return compact.format(value);
  const rounded = (count) => Number(value.toPrecision(count));
  if (size && size < 1e-3) return rounded(digits).toExponential();
  if (size >= 1e3) digits = Math.max(digits, 4);
  while (size < 10 && digits < 7 && Number.isInteger(rounded(digits))) digits += 1;
  return String(rounded(digits));
}

const precise = (value) => number(value, 7);
const stepRange = (first, last) => (first === last ? `step ${whole(last)}` : `steps ${whole(first)} to ${whole(last)}`);
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
const whole = (value) => value.toLocaleString("en");
const sum = (values) => values.reduce((a, b) => a + b, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Each is [last step, value, first step], and the value is the mean over those steps.
function points(run, metric) {
  const pairs = (run.series[metric] ?? []).map((value, place) => [run.at[place], value, run.since[place]]);
  return pairs.filter(([, value]) => value !== null);
}
