// The list of all controllers.

import { getElement, html, updateChildren } from "./dom.js";
import {
  DIAL_SOURCE_LABELS,
  MODE_LABELS,
  describeAuthority,
  describeGuard,
  formatDial,
  formatNumber,
  renderState,
} from "./format.js";

function renderCell(value, caption) {
  return html("div", {}, html("div", {}, value), html("div", { class: "muted small" }, caption));
}

function renderRow(summary) {
  const { status, severity, charts, latest } = summary;
  const [measurement, action] = ["measurement", "action"].map((kind) =>
    charts.find((chart) => chart.kind === kind),
  );
  // Without a connection, the last readings are no longer the plant's present values.
  const readings = status.state === "disconnected" ? {} : (latest?.readings ?? {});
  const renderReading = (name, unit) =>
    name ? renderCell(formatNumber(readings[name], unit), name) : renderCell();
  const guard = describeGuard(status);
  const dialSource = DIAL_SOURCE_LABELS[status.dial_source];
  return html(
    "a",
    { class: `row ${severity}`, href: `#/${encodeURIComponent(status.name)}` },
    renderCell(html("span", { class: "name" }, status.name), MODE_LABELS[status.mode]),
    renderCell(renderState(summary), describeAuthority(status)),
    renderReading(measurement.name, measurement.unit),
    renderReading(measurement.setpoint, measurement.unit),
    renderReading(action.name, action.unit),
    status.dial == null ? renderCell() : renderCell(`Dial ${formatDial(status.dial)}`, dialSource),
    guard && html("p", { class: "message small" }, guard),
    status.alarms.map((alarm) => html("p", { class: "message" }, alarm)),
  );
}

export function renderOverview({ controllers }) {
  const isNormal = (summary) => summary.severity === "normal";
  const alarmCount = controllers.length - controllers.filter(isNormal).length;
  const activeCount = controllers.filter(({ status }) => status.state === "active").length;
  const attention = `${alarmCount || "none"} need${alarmCount > 1 ? "" : "s"} attention`;
  document.title = alarmCount ? `(${alarmCount}) Leeway` : "Leeway";
  updateChildren(
    getElement("counts"),
    `${controllers.length} in total · ${activeCount} writing to the plant · ${attention}`,
  );

  const filter = getElement("filter").value.trim().toLowerCase();
  const matches = controllers.filter(({ status }) => status.name.toLowerCase().includes(filter));
  const renderGroup = (title, group) =>
    group.length && [html("h2", {}, title), html("div", { class: "card" }, group.map(renderRow))];
  updateChildren(
    getElement("controllers"),
    renderGroup("Needs attention", matches.filter((summary) => !isNormal(summary))),
    renderGroup("Normal", matches.filter(isNormal)),
    !matches.length && html("h2", { class: "muted" }, "No name matches the filter."),
  );
}
