// Formats numbers, times and the service's states for an operator.

import { html } from "./dom.js";

const STATE_LABELS = {
  active: "In control",
  shadow: "Shadowing",
  disabled: "Not enabled",
  waiting: "Waiting to start",
  paused: "Test paused",
  finished: "Test finished",
  tripped: "Tripped",
  overrun: "Overrun",
  disconnected: "Disconnected",
  error: "Error",
};
export const MODE_LABELS = {
  shadow: "Shadow mode",
  excite: "Plant test",
  trial: "Trial mode",
  control: "Control mode",
};
export const DIAL_SOURCE_LABELS = {
  operator: "Held by operator",
  config: "Configured",
  trial: "Autopilot",
  tuned: "Tuned",
  recommended: "Recommended",
  default: "Default",
};
const GUARD_DESCRIPTIONS = {
  unfamiliar: "The readings are outside the training log, so the dial fades toward 0.",
  degraded:
    "A disturbance or its forecast is faulty and is ignored, or a faulty readback holds the dial at 0.",
  late: "A period was missed, so the controller acts at dial 0.",
};
export const FAULT_STATES = ["tripped", "overrun", "disconnected", "error"];

const timeFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const dateFormat = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** Format to `digits` significant digits. A missing value is a dash. */
export function formatNumber(value, unit = null, digits = 4) {
  if (value == null) return "–";
  const magnitude = Math.abs(value);
  let text = magnitude >= 10 ** digits - 1 ? value.toFixed(0) : value.toPrecision(digits);
  if (value === 0) text = "0";
  else if (magnitude < 1e-4 || magnitude >= 1e9) text = value.toExponential(2);
  return text.replace("-", "−") + (unit ? `\u00a0${unit}` : "");
}

/** Two decimals, or three where a dial has them. */
export const formatDial = (dial) => (dial == null ? "–" : dial.toFixed(3).replace(/0$/, ""));
export const formatTime = (seconds) => timeFormat.format(seconds * 1000);
export const formatDate = (seconds) => dateFormat.format(seconds * 1000);

export function formatDuration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function renderState({ status, severity }) {
  let label = STATE_LABELS[status.state] ?? status.state;
  if (status.state === "active" && status.mode === "excite") label = "Test running";
  if (status.state === "finished" && status.mode === "trial") label = "No safe dial";
  if (status.state === "shadow" && status.verdict == null && !status.shadow) label = "Recording";
  return html("span", { class: `state ${status.state} ${severity}` }, label);
}

/** Return what the controller's guards did in the last period, if that is not a fault. */
export function describeGuard({ state, controller_status: guardStatus }) {
  return FAULT_STATES.includes(state) ? null : GUARD_DESCRIPTIONS[guardStatus];
}

/** Say who moves the actuators. The plant's side of a fault is unknown, so it is not asserted. */
export function describeAuthority({ state, mode }) {
  if (state === "active") {
    return mode === "excite" ? "Leeway adds test offsets" : "Leeway sets the outputs";
  }
  return "Leeway writes nothing";
}
