// What an adapter's versions are judged by: the figures of its split, and their comparisons.

import { chart, seriesClass } from "./chart.js";
import { counted, element, find, formatCount, formatTime, redraw, table } from "./dom.js";

const percent = (value) => `${(100 * value).toFixed(1)}%`;
const milliseconds = (value) => `${value.toFixed(value < 100 ? 1 : 0)} ms`;
const ratio = (count, whole) => (whole ? count / whole : null);
// The title, the value or null, and how it is written.
const FIGURES = [
  ["Requests", (each) => each.requests, formatCount],
  ["Callers' mistakes", (each) => ratio(each.mistakes, each.requests), percent],
  ["Failures", (each) => ratio(each.failures, each.requests - each.mistakes), percent],
  ["Unfinished", (each) => ratio(each.unfinished, each.requests - each.mistakes - each.failures), percent],
  ["Hit the length limit", (each) => each.cut_off_rate, percent],
  ["First token", (each) => each.first_token_ms, milliseconds],
  ["Per token", (each) => each.per_token_ms, milliseconds],
  ["Scores given", (each) => each.feedback.count, formatCount],
  ["Mean score", (each) => each.feedback.mean, (value) => value.toFixed(2)],
];
const decimal = (value) => value.toFixed(4);
const MEASURES = {
  failed: ["Refused rows", percent],
  preference_accuracy: ["Preference accuracy", percent],
  reward_accuracy: ["DPO reward accuracy", percent],
  accuracy: ["Accuracy", percent],
  loss: ["Loss", decimal],
  row_loss: ["Loss, each row alike", decimal],
  ndcg_at_10: ["nDCG@10", decimal],
  mrr: ["Reciprocal rank", decimal],
  exact_match: ["Exact match", percent],
  valid_json: ["Valid JSON", percent],
  did_not_stop: ["Did not stop", percent],
  length: ["Length in tokens", (value) => value.toFixed(1)],
  agreement: ["Agreement", percent],
};
const VERDICTS = { worse: "is worse than", better: "is better than", tie: "is not shown to be better, or too much worse, than", too_few_rows: "has too few rows to be told from" };

export function showEvidence({ versions, traffic, waiting_for: waitingFor }, timeline) {
  const measured = versions.filter(({ figures }) => figures).map(({ version, figures }) => [version, figures]);
  redraw(find("#figures"), [measured, traffic, waitingFor], () => (measured.length ? sideBySide(measured, Object.keys(traffic).length, waitingFor) : []));
  redraw(find("#timeline"), timeline, () => (timeline.data.length ? overTime(timeline) : []));
  const compared = versions.filter(({ comparison }) => comparison).map(({ version, comparison }) => [version, comparison]);
  redraw(find("#comparisons"), compared, () => compared.toReversed().map(comparisonCard));
}

function sideBySide(measured, isSplit, waitingFor) {
  const rows = FIGURES.map(([title, valueOf, written]) => [title, ...measured.map(([, figures]) => (valueOf(figures) === null ? "" : written(valueOf(figures))))]);
  return [
    element("h3", {}, isSplit ? "Since the shares were set" : "In the last split"),
    ...(waitingFor ? [element("p", {}, `The rollout waits for ${waitingFor}.`)] : []),
    table(["", ...measured.map(([version]) => `Version ${version}`)], rows, "The versions side by side"),
    element("p", { className: "quiet" }, "These are the requests that the split has drawn, on all replicas. A request that names a version is left out."),
  ];
}

function overTime({ data, period_seconds: seconds }) {
  const numbers = [...new Set(data.map(({ version }) => version))].sort((one, other) => one - other);
  const span = [data[0].time, data.at(-1).time];
  const charts = FIGURES.flatMap(([title, valueOf, written]) => {
    const series = numbers.map((number) => [`Version ${number}`, data.filter((each) => each.version === number && valueOf(each) !== null).map((each) => [each.time, valueOf(each)])]);
    return series.some(([, points]) => points.length) ? [chart(title, series, span, written)] : [];
  });
  const legend = numbers.map((number, at) => element("strong", { className: seriesClass(at) }, `● Version ${number}`));
  return [
    element("h3", {}, "Over time"),
    element("div", { className: "bar" }, ...legend, element("span", { className: "quiet" }, `Each point is ${counted(seconds / 60, "minute")} of a split.`)),
    element("div", { className: "charts" }, ...charts),
  ];
}

function comparisonCard([version, { against, data, rows, made_at: madeAt, confidence, verdict, differences, worst_rows: worst }]) {
  const lines = differences.map(({ measure, incumbent, value, interval, verdict: own }) => {
    const [title, written] = MEASURES[measure];
    const signed = (number) => `${number < 0 ? "" : "+"}${written(number)}`;
    const change = measure === "agreement" ? "" : `${signed(value - incumbent)}${interval ? ` (${interval.map(signed).join(" to ")})` : ""}`;
    return [title, written(incumbent), written(value), change, ["worse", "better"].includes(own) ? element("span", { className: own }, own) : ""];
  });
  const title = `Comparison of version ${version}`;
  return element(
    "div",
    { className: "card", role: "group", ariaLabel: title },
    element("h3", { className: verdict }, `Version ${version} ${VERDICTS[verdict]} ${against}`),
    element("p", { className: "quiet" }, `${counted(rows, "row")} of ${data}, on ${formatTime(madeAt)}`),
    table(["", against, `Version ${version}`, `Change (${Number((100 * confidence).toPrecision(3))}% interval)`, ""], lines, `Measures of version ${version}`),
    ...(worst.length ? [element("p", {}, `The rows that got worse most are on the lines ${worst.map(({ line }) => line).join(", ")}.`)] : []),
  );
}
