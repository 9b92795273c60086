// One controller's page, apart from its controls.

import { renderTrends, renderTrialChart } from "./charts.js";
import { getElement, html, updateChildren } from "./dom.js";
import {
  MODE_LABELS,
  describeAuthority,
  describeGuard,
  formatDate,
  formatDial,
  formatNumber,
  formatTime,
  renderState,
} from "./format.js";

// Outside shadow mode, the few periods before each takeover are too short a comparison to show.
const MIN_COMPARED_PERIODS = 30;
const NOISE_STANDARD_ERRORS = 2;

const renderNote = (text) => html("p", { class: "muted small" }, text);

function renderCard(title, ...children) {
  return html("section", { class: "card" }, html("h2", {}, title), children);
}

function renderFigures(figures) {
  const items = Object.entries(figures).map(([term, value]) =>
    html("div", {}, html("dt", {}, term), html("dd", {}, value)),
  );
  return html("dl", {}, items);
}

function renderShadow({ status, charts }) {
  const minPeriods = status.mode === "shadow" ? 1 : MIN_COMPARED_PERIODS;
  const comparisons = status.shadow?.filter(({ periods }) => periods >= minPeriods) ?? [];
  if (!comparisons.length) return null;
  return renderCard(
    "Shadow comparison",
    comparisons.map((comparison) => {
      const { unit } = charts.find((chart) => chart.name === comparison.action);
      const figures = renderFigures({
        "Difference, RMS": formatNumber(comparison.rms_difference, unit, 3),
        "Difference, largest": formatNumber(comparison.max_difference, unit, 3),
        "Plant's moves, RMS": formatNumber(comparison.rms_plant_move, unit, 3),
        "Leeway's moves, RMS": formatNumber(comparison.rms_controller_move, unit, 3),
      });
      return html("div", {}, html("h3", {}, comparison.action), figures);
    }),
    renderNote(`Over ${comparisons[0].periods} periods with the plant's own loop in charge.`),
  );
}

function renderMonitor({ monitor, verdict }) {
  if (!monitor) return null;
  const { prediction_error_ratio: ratio, response_change: change, unfamiliar_share: share } = monitor;
  return renderCard(
    "Model health",
    monitor.retrain && html("span", { class: "state warning" }, "Retraining advised"),
    renderFigures({
      "Cost with Leeway": formatNumber(monitor.cost, null, 3),
      "Baseline cost": formatNumber(monitor.baseline_cost, null, 3),
      "Prediction error": ratio == null ? "–" : `${ratio.toFixed(2)} × training`,
      "Plant's response": change == null ? "–" : `${(1 + change).toFixed(2)} × model`,
      "Unfamiliar readings": share == null ? "–" : `${(100 * share).toFixed(1)}%`,
      "Training verdict": verdict ?? "–",
    }),
    renderNote("Over recent periods. A dash means that there is no figure yet."),
  );
}

function describeTrial({ failed, asked, improvement, baseline, error }) {
  if (failed) return html("span", { class: "state fault" }, "Failed");
  const parts = asked ? [] : ["Operator's dial"];
  if (improvement != null && baseline) {
    const percent = Math.abs((100 * improvement) / baseline).toFixed(0);
    const caveat = Math.abs(improvement) < NOISE_STANDARD_ERRORS * error ? ", within the noise" : "";
    parts.unshift(`${percent}% ${improvement < 0 ? "worse" : "better"} than dial 0${caveat}`);
  }
  return parts.join(". ");
}

function renderTrials({ trials, status }, width) {
  if (!trials.length) {
    return status.mode === "trial" && renderCard("Trials", renderNote("No trial has finished yet."));
  }
  const renderRow = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  const rows = trials.map((trial, index) => {
    const error = trial.error == null ? "" : ` ± ${formatNumber(trial.error, null, 2)}`;
    const score = formatNumber(trial.score, null, 3) + error;
    return renderRow("td", [`${index + 1}`, formatDial(trial.dial), score, describeTrial(trial)]);
  });
  return renderCard(
    "Trials",
    renderNote("Score against dial, with standard errors. Higher is better."),
    renderTrialChart(trials.filter((trial) => trial.score != null), width),
    html(
      "div",
      { class: "scrollable" },
      html("table", {}, renderRow("th", ["No.", "Dial", "Score", "Result"]), rows.reverse()),
    ),
  );
}

/** `cursorX` is the pointer's distance from the trends' left edge in pixels, or null. */
export function renderDetail(detail, cursorX) {
  const { status, severity, other_alarm_count: otherCount } = detail;
  const alarmCount = otherCount + (severity === "normal" ? 0 : 1);
  document.title = `${alarmCount ? `(${alarmCount}) ` : ""}${status.name} · Leeway`;
  updateChildren(
    getElement("other-alarms"),
    otherCount && `${otherCount} ${otherCount > 1 ? "others need" : "other needs"} attention`,
  );
  const facts = [MODE_LABELS[status.mode], describeAuthority(status), `Period\u00a0${status.period}\u00a0s`];
  updateChildren(
    getElement("heading"),
    html("div", { class: "headline" }, html("h1", {}, status.name), renderState(detail)),
    html("p", { class: "muted" }, facts.join(" · ")),
    status.detail && !status.alarms.includes(status.detail) && html("p", {}, status.detail),
    html("p", {}, describeGuard(status)),
  );
  updateChildren(
    getElement("alarms"),
    status.alarms.map((alarm) => html("p", { class: severity }, alarm)),
  );

  const width = getElement("trends").clientWidth;
  const { elements, time } = renderTrends(detail, width, cursorX);
  updateChildren(getElement("trends"), elements);
  updateChildren(getElement("cursor-time"), time && `Values at ${formatDate(time)}, ${formatTime(time)}`);
  updateChildren(getElement("trials"), renderTrials(detail, width));
  updateChildren(getElement("figures"), renderShadow(detail), renderMonitor(status));
}
