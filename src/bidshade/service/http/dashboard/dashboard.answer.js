// The summary text: the saving, the verdicts, and the recommended next step.
import { formatChange, formatCount, formatDuration, createMoneyFormatter, formatPercent, formatTime } from "./dashboard.parts.js";

function formatControlName({ current_bid_share: fraction }) {
  if (fraction > 0.99) return "your current bids";
  return fraction < 0.01 ? "bidding the value" : `your current bids (the value, on the ${formatPercent(1 - fraction)} with none)`;
}

// Return [headline, detail] for the `saving` object of /v1/stats.
function formatHeadline(saving, currency) {
  const range = saving.intervals.total;
  const formatAmount = createMoneyFormatter([saving.total]);
  const total = `${formatAmount(Math.abs(saving.total))} ${currency}`;
  const period = `${formatCount(saving.auctions)} auctions from ${formatTime(saving.from)} to ${formatTime(saving.to)}`;
  const detail = range ? `The change in surplus is from ${range.map(formatAmount).join(" to ")} ${currency}, over ${period}.` : `That is from ${period}.`;
  if (saving.verdict) return [`Shading has ${saving.total > 0 ? "saved" : "lost"} ${total} against ${formatControlName(saving)}.`, detail];
  const forecast = saving.seconds_to_verdict == null ? "There is no sign yet of when a verdict could come."
    : `If that difference is real, a verdict needs about ${formatDuration(saving.seconds_to_verdict)} more.`;
  return [`Too early to tell: shading is ${total} ${saving.total >= 0 ? "ahead of" : "behind"} ${formatControlName(saving)} so far.`, `${detail} ${forecast}`];
}

function formatArmVerdicts(comparisons) {
  const decidedPairs = comparisons.filter((pair) => pair.verdict);
  if (!decidedPairs.length) return comparisons.length ? ["No arm differs significantly from another."] : [];
  return [decidedPairs.map((pair) => `Arm ${pair.arm} is ${pair.verdict} than ${pair.against}.`).join(" ")];
}

function formatNextStep({ rollout, auctions, saving, exploring, learned }) {
  if (!auctions) return "Send bids as the wiring guide shows. To see this page with simulated traffic, run bidshade serve --demo.";
  if (rollout.mode === "off") return "Every bid is the control, and nothing is learned. Choose shadow or shade below to continue.";
  if (rollout.mode === "shadow") {
    const totalOutcomes = formatCount(Object.values(learned).reduce((sum, outcomeCount) => sum + outcomeCount, 0));
    const explorationText = exploring ? ` Explored bids spend ${formatChange(exploring.spend_change)} compared with the others.` : " Setting explore would train it faster.";
    return `In shadow mode your bids are unchanged, and the model has learned from ${totalOutcomes} results.${explorationText} When every exchange's notices are ok, shade 20% of traffic below.`;
  }
  if (saving?.verdict === "worse") return "Switch off, or deploy a better model.";
  if (saving?.verdict === "better" && rollout.share < 1) return "Raise the share below to save more.";
  return saving ? "" : "A saving needs traffic on both a policy and the holdout. Check that the share and the holdout are above 0.";
}

// Return the summary's paragraphs for the body of /v1/stats.
export function formatSummary(stats) {
  const { saving, currency } = stats;
  if (!saving) return [stats.auctions ? "No saving is measured yet." : "No traffic yet.", formatNextStep(stats)];
  const [headline, detail] = formatHeadline(saving, currency);
  const spendText = saving.same_spend
    ? `For about the same spend, the value bought changes by ${formatChange(saving.value_for_spend_change)}.`
    : `Spend is ${formatChange(saving.spend_change)}, with ${formatChange(-saving.wins_lost)} in wins.`;
  const holdoutText = saving.holdout_cost > 0 ? ` Keeping the holdout has cost about ${createMoneyFormatter([saving.total])(saving.holdout_cost)} ${currency}.` : "";
  return [headline, detail, spendText + holdoutText, ...formatArmVerdicts(stats.arm_comparisons), formatNextStep(stats)].filter(Boolean);
}
