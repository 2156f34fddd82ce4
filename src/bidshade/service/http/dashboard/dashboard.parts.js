// DOM helpers, number formatters and tables. Names come from bid requests, so they are inserted only as text nodes.

const SVG_TAGS = ["svg", "line", "polyline", "polygon", "rect", "text"];

export function createElement(tag, attributes, ...children) {
  const node = SVG_TAGS.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const getElement = (id) => document.getElementById(id);
export const setContent = (id, ...nodes) => getElement(id).replaceChildren(...nodes);

const withPlaceholder = (format) => (number) => (number == null ? "-" : format(number));
const createFormatter = (decimalCount, overrides = {}) => {
  const options = { minimumFractionDigits: decimalCount, maximumFractionDigits: decimalCount, signDisplay: "negative", ...overrides };
  return withPlaceholder(new Intl.NumberFormat("en-US", options).format);
};
export const formatCount = createFormatter(0);
export const formatPercent = createFormatter(1, { style: "percent" });
export const formatChange = createFormatter(1, { style: "percent", signDisplay: "exceptZero" });
export const formatTime = (seconds) => new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

// Return a formatter that shows the largest of `amounts` to three significant digits, with 2 to 8 decimals.
export function createMoneyFormatter(amounts) {
  const largest = Math.max(0, ...amounts.map((amount) => Math.abs(amount ?? 0)));
  return createFormatter(largest ? Math.min(Math.max(2, 2 - Math.floor(Math.log10(largest))), 8) : 2);
}
export const formatMoney = (amount) => createMoneyFormatter([amount])(amount);

export function formatDuration(seconds) {
  const [unitSeconds, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([minSeconds]) => seconds >= 1.5 * minSeconds) ?? [1, "second"];
  const number = Math.max(Math.round(seconds / unitSeconds), 1);
  return `${number} ${unit}${number === 1 ? "" : "s"}`;
}

// Render a table into element `id`. A cell is text, a node, or {amount, range} for money, whose decimal count is
// chosen for the whole column.
export function renderTable(id, headers, rows) {
  const formats = headers.map((_, index) => createMoneyFormatter(rows.map((row) => row[index]?.amount)));
  const createContent = (cell, index) => (cell.constructor === Object ? createIntervalCell(cell.amount, cell.range, formats[index]) : cell);
  const body = rows.map((row) => createElement("tr", {}, ...row.map((cell, index) => createElement("td", { "data-label": headers[index] }, createContent(cell, index)))));
  const head = createElement("thead", {}, createElement("tr", {}, ...headers.map((header) => createElement("th", {}, header))));
  setContent(id, ...(rows.length ? [createElement("table", {}, head, createElement("tbody", {}, ...body))] : []));
}

// Return the formatted `value`, with its confidence interval `range` in small print if there is one.
export function createIntervalCell(value, range, format) {
  const bounds = value != null && range ? [createElement("small", {}, range.map(format).join(" to "))] : [];
  return createElement("span", {}, format(value), ...bounds);
}
