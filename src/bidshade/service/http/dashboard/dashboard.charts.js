// Small SVG charts.
import { createElement, formatMoney, createMoneyFormatter, formatPercent } from "./dashboard.parts.js";

const HALF_DAY_SECONDS = 43200; // a longer history has dates in its labels

// Draw a line chart of `points`, each {x, y, margin}. Points with no y are skipped, and margins form a band.
// `createYFormatter` receives the y limits. `range` fixes those limits; otherwise they fit the data.
function createChart(caption, points, formatX, createYFormatter, range) {
  const plottedPoints = points.filter((point) => point.y != null);
  const extents = range ?? plottedPoints.flatMap(({ y, margin }) => [y - (margin ?? 0), y + (margin ?? 0)]);
  const [low, high] = [Math.min(0, ...extents), Math.max(0, ...extents) || 1];
  const [minX, maxX] = [points[0].x, points.at(-1).x];
  const format = createYFormatter([low, high]);
  // The plot area spans x from `left` to 334 and y from 10 to 150. A label character is about 6.5 units wide.
  const left = 10 + 6.5 * Math.max(format(low).length, format(high).length);
  const scaleX = (position) => left + ((334 - left) * (position - minX)) / (maxX - minX || 1);
  const scaleY = (height) => 150 - (140 * (height - low)) / (high - low);
  const grid = [0, 0.5, 1].flatMap((fraction) => [
    createElement("line", { x1: left, x2: 334, y1: 150 - 140 * fraction, y2: 150 - 140 * fraction }),
    createElement("text", { x: left - 5, y: 154 - 140 * fraction, "text-anchor": "end" }, format(low + fraction * (high - low))),
  ]);
  const labels = [[minX, "start"], [maxX, "end"]].map(([position, anchor]) => createElement("text", { x: scaleX(position), y: 168, "text-anchor": anchor }, formatX(position)));
  const bandPoints = plottedPoints.filter((point) => point.margin != null);
  const outline = [...bandPoints.map((point) => [scaleX(point.x), scaleY(point.y + point.margin)]), ...bandPoints.toReversed().map((point) => [scaleX(point.x), scaleY(point.y - point.margin)])];
  return createElement("figure", {}, createElement("figcaption", {}, caption),
    createElement("svg", { viewBox: "0 0 340 175", role: "img", "aria-label": caption }, ...grid, ...labels,
      createElement("polygon", { points: outline.join(" ") }),
      createElement("polyline", { points: plottedPoints.map((point) => [scaleX(point.x), scaleY(point.y)]).join(" ") })));
}

export function createHistoryCharts(history, currency) {
  if (history.length < 2) return [createElement("small", {}, "There is not enough data yet for this range.")];
  const style = history.at(-1).time - history[0].time > HALF_DAY_SECONDS ? { month: "short", day: "numeric", hour: "numeric" } : { timeStyle: "medium" };
  const formatTimeLabel = (seconds) => new Date(1000 * seconds).toLocaleString([], style);
  const getSeries = (name) => history.map((point) => ({ x: point.time, y: point[name], margin: name === "saving" ? point.margin : null }));
  return [
    createChart(`Spend per hour, ${currency}`, getSeries("spend_per_hour"), formatTimeLabel, createMoneyFormatter),
    createChart("Win rate", getSeries("win_rate"), formatTimeLabel, () => formatPercent),
    createChart(`Saving so far, ${currency}, with its interval`, getSeries("saving"), formatTimeLabel, createMoneyFormatter),
  ];
}

export function createCurveChart({ placement, arm, prices, chances: probabilities }) {
  const points = prices.map((price, index) => ({ x: price, y: probabilities[index] }));
  return points.length ? createChart(`${placement || "(no placement)"}, ${arm}`, points, formatMoney, () => formatPercent, [0, 1]) : "";
}

export function createBudgetBar({ limit, spent, held, planned }) {
  const toPercent = (amount) => Math.min((100 * amount) / (limit || 1), 100);
  const createRect = (name, x, width) => createElement("rect", { class: name, x, width, y: 0, height: 1 });
  return createElement("svg", { class: "bar", viewBox: "0 0 100 1", preserveAspectRatio: "none", role: "img", "aria-label": "Spend against plan" },
    createRect("held", 0, toPercent(spent + held)), createRect("spent", 0, toPercent(spent)), createRect("plan", Math.min(toPercent(planned), 98.5), 1.5));
}
