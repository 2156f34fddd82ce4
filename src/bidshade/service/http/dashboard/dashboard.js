// The dashboard's entry point: polls the API, renders the page, and submits rollout changes.
import { formatSummary } from "./dashboard.answer.js";
import { createBudgetBar, createCurveChart, createHistoryCharts } from "./dashboard.charts.js";
import { getElement, formatChange, formatCount, formatDuration, createElement, setContent, formatMoney, formatPercent, createIntervalCell, renderTable, formatTime } from "./dashboard.parts.js";

const REFRESH_MILLISECONDS = 2000;
const REQUEST_TIMEOUT_MILLISECONDS = 6000;
const MAX_ROW_COUNT = 15;
const MAX_RULE_COUNT = 10;
const ARM_NAMES = {
  holdout: "holdout (as today)",
  "not-rolled-out": "not rolled out (as today)",
  shadow: "shadow (as today)",
  "shadow-explored": "explored at random",
  "passed-through": "passed through (as today)",
  landscape: "landscape (the default policy)",
};
const form = getElement("switch");
let lastUpdateTime = null;
let renderedRollout = "";

async function requestJson(path, body) {
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  // The base URL omits any credentials in the page's URL, because fetch rejects a URL that contains them.
  const response = await fetch(new URL(path, location.origin + location.pathname), { ...options, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MILLISECONDS) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

const sumField = (arms, name) => Object.values(arms).reduce((sum, metrics) => sum + metrics[name], 0);

function createSavingCells(saving) {
  if (!saving) return [{ amount: null }, "-", "-"];
  const formatNegated = (name) => (saving[name] == null ? "-" : formatChange(-saving[name]));
  return [{ amount: saving.total, range: saving.intervals.total }, formatNegated("cpm_cut"), formatNegated("wins_lost")];
}

function createSegmentCells({ arms, saving }) {
  const knownCount = sumField(arms, "auctions") - sumField(arms, "unknown");
  return [formatCount(sumField(arms, "auctions")), formatPercent(knownCount ? sumField(arms, "wins") / knownCount : null), { amount: sumField(arms, "spend") }, ...createSavingCells(saving)];
}

function renderBudgets(budgets, currency) {
  const getPlanDeviation = ({ limit, spent, held, planned }) => (limit ? Math.abs(spent + held - planned) / limit : 0);
  const topBudgets = Object.entries(budgets).sort((a, b) => getPlanDeviation(b[1]) - getPlanDeviation(a[1])).slice(0, MAX_ROW_COUNT);
  renderTable("budgets", ["Campaign", "Period", "Against plan", `Limit, ${currency}`, "Planned by now", "Spent", "Held", "Bids"], topBudgets.map(([name, budget]) => [
    budget.goal ? `${name} (goal: ${budget.goal})` : name,
    createElement("span", {}, formatTime(budget.period_start), createElement("small", {}, `to ${formatTime(budget.period_end)}`)),
    budget.limit === null ? "no limit" : createBudgetBar(budget),
    ...[budget.limit, budget.planned, budget.spent, budget.held].map((amount) => ({ amount })),
    budget.share === 0 ? "stopped" : budget.share < 1 ? `held back to ${formatPercent(budget.share)}` : "not held back",
  ]));
  const budgetCount = Object.keys(budgets).length;
  if (budgetCount > MAX_ROW_COUNT) getElement("budgets").append(createElement("small", {}, `The ${MAX_ROW_COUNT} furthest from plan, of ${formatCount(budgetCount)}.`));
}

function renderTables(stats, paths) {
  const { currency } = stats;
  const savingHeaders = [`Saved, ${currency}`, "Change in CPM", "Change in wins"];
  const metricHeaders = ["Auctions", "Win rate", `Spend, ${currency}`, ...savingHeaders];
  const keepIfClicks = (cells) => (stats.clicks ? cells : []);
  renderTable("arms", ["Arm", "Auctions", "Win rate", "CPM", `Spend, ${currency}`, ...savingHeaders, ...keepIfClicks(["Clicks", "Cost per click"])],
    Object.entries(stats.arms).filter(([, arm]) => arm.auctions).map(([name, arm]) => [
      ARM_NAMES[name] ?? name, formatCount(arm.auctions), createIntervalCell(arm.win_rate, arm.intervals.win_rate, formatPercent),
      { amount: arm.avg_cpm }, { amount: arm.spend }, ...createSavingCells(arm.saving),
      ...keepIfClicks([formatCount(arm.clicks), { amount: arm.cost_per_click, range: arm.intervals.cost_per_click }]),
    ]));
  const topExchanges = stats.exchanges.toSorted((a, b) => b.frozen - a.frozen || b.bids - a.bids).slice(0, 2 * MAX_ROW_COUNT);
  renderTable("exchanges", ["Exchange", "Notices", "Max win delay", "Result unknown", ...metricHeaders], topExchanges.map((segment) =>
    [segment.exchange || "(unnamed)", segment.status, formatDuration(segment.longest_delay + 1), formatCount(sumField(segment.arms, "unknown")), ...createSegmentCells(segment)]));
  renderTable("campaigns", ["Campaign", ...metricHeaders, "Value for the same spend"], Object.entries(stats.campaigns).map(([name, segment]) =>
    [name, ...createSegmentCells(segment), segment.saving?.same_spend ? createIntervalCell(segment.saving.value_for_spend_change, segment.saving.intervals.value_for_spend_change, formatChange) : "-"]));
  renderTable("placements", ["Placement", ...metricHeaders], stats.placements.map((segment) => [segment.placement || "(none)", ...createSegmentCells(segment)]));
  if (getElement("search").value && !stats.placements.length) setContent("placements", "No placement has that in its name.");
  renderTable("paths", ["Path", "Bids", "Win rate", "Price over value", "Confidence"], paths.filter((path) => path.drop).slice(0, MAX_ROW_COUNT).map((path) =>
    [`${path.domain} on ${path.exchange}`, formatCount(path.auctions), formatPercent(path.win_rate), formatPercent(path.price_share), formatPercent(Math.min(path.confidence_worse, 0.99))]));
  renderTable("days", ["Day", ...metricHeaders], stats.days.slice(-7).toReversed().map((day) => [day.day, ...createSegmentCells(day)]));
  renderTable("routing", ["Exchange", "Impressions", "Clicks", "CPM"], Object.entries(stats.routing).map(([name, totals]) =>
    [name, formatCount(totals.impressions), formatCount(totals.clicks), { amount: totals.cpm }]));
  const reasons = { "Bid passed through": stats.passed_through, "Notice rejected": stats.notices_refused, "No bid": stats.no_bids };
  renderTable("reasons", ["Event and reason", "Count"], Object.entries(reasons).flatMap(([category, counts]) =>
    Object.entries(counts).map(([reason, eventCount]) => [`${category}: ${reason.replaceAll("_", " ")}`, formatCount(eventCount)])));
}

function renderRollout({ mode, share, campaigns = {}, exchanges = {} }) {
  const modeDescriptions = { off: "Shading is off: every bid is as it is today.", shadow: `Shadowing ${formatPercent(share)} of traffic.`, shade: `Shading ${formatPercent(share)} of traffic, less the holdout.` };
  const rules = [...Object.entries(campaigns), ...Object.entries(exchanges)].map(([name, rule]) => `${name}: ${rule.mode ?? mode} on ${formatPercent(rule.share ?? share)}`);
  setContent("rollout", modeDescriptions[mode] + (rules.length && mode !== "off" ? ` Except ${rules.slice(0, MAX_RULE_COUNT).join("; ")}${rules.length > MAX_RULE_COUNT ? `, and ${formatCount(rules.length - MAX_RULE_COUNT)} more` : ""}.` : ""));
  // Update the form only when the rollout changes, so that a refresh does not overwrite what the user is typing.
  if (renderedRollout !== `${mode} ${share}`) [form.mode.value, form.share.value] = [mode, +(100 * share).toFixed(4)];
  renderedRollout = `${mode} ${share}`;
}

function renderPage(stats, curves, history, paths) {
  setContent("alerts", ...stats.problems.slice(0, MAX_ROW_COUNT).map(({ cause, remedy, since }) =>
    createElement("p", {}, createElement("strong", {}, cause), ` ${remedy}`, createElement("small", {}, `Since ${formatTime(since)}`))));
  setContent("answer", ...formatSummary(stats).map((sentence) => createElement("p", {}, sentence)));
  const totals = { Bids: formatCount(stats.bids), Wins: formatCount(stats.wins), [`Spend, ${stats.currency}`]: formatMoney(stats.spend), "Waiting for notices": formatCount(stats.pending) };
  setContent("totals", ...Object.entries(totals).map(([name, text]) => createElement("div", {}, name, createElement("strong", {}, text))));
  renderRollout(stats.rollout);
  setContent("history", ...createHistoryCharts(history[getElement("range").value], stats.currency));
  renderBudgets(stats.budgets, stats.currency);
  renderTables(stats, paths);
  setContent("curves", ...curves.map(createCurveChart));
}

function renderStatus(className, text) {
  document.body.className = className;
  setContent("status", text);
}

async function refresh() {
  const search = encodeURIComponent(getElement("search").value);
  try {
    const [stats, { curves }, history, { paths }] = await Promise.all(
      [`v1/stats?placements=${MAX_ROW_COUNT}&campaigns=${MAX_ROW_COUNT}&search=${search}`, "v1/curves", "v1/history", `v1/paths?search=${search}`].map((path) => requestJson(path)));
    renderPage(stats, curves, history, paths);
    const problemCount = stats.problems.length;
    if (stats.problems.some(({ kind }) => ["storage", "the shared store", "learning"].includes(kind))) {
      renderStatus("stale", "Storage or learning is failing, so these figures are stale");
    } else {
      lastUpdateTime = new Date().toLocaleTimeString();
      renderStatus(problemCount ? "degraded" : "", `${problemCount ? `${problemCount} problem${problemCount > 1 ? "s" : ""}` : "All is well"} at ${lastUpdateTime}`);
    }
  } catch (error) {
    renderStatus("stale", `The service does not answer${lastUpdateTime ? `. These figures are from ${lastUpdateTime}` : ""}`);
    setContent("alerts", createElement("p", {}, `The request failed (${error.message}). Check that the service is running, and read its log.`));
  }
}

async function setRollout(rollout) {
  try {
    const result = await requestJson("v1/rollout", rollout);
    renderRollout(result);
    setContent("switched", result.stored ? "" : "The change applies in this process, but could not be stored for other processes or for a restart.");
  } catch (error) {
    setContent("switched", `That may not have been applied (${error.message}). Try again.`);
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const rollout = { mode: form.mode.value, share: form.share.value / 100 };
  if (rollout.mode !== "shade" || confirm(`Shade ${formatPercent(rollout.share)} of real bids?`)) setRollout(rollout);
});
getElement("off").addEventListener("click", () => setRollout({ mode: "off" }));
getElement("range").addEventListener("change", refresh);
getElement("search").addEventListener("change", refresh);

for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
}
