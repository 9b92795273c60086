// SVG charts, drawn at the container's width in pixels so that text keeps its size.

import { html, svg } from "./dom.js";
import { FAULT_STATES, formatDate, formatDial, formatNumber, formatTime } from "./format.js";

const MARGIN = { left: 52, right: 12, top: 8, bottom: 22 }; // Pixels.
const MIN_TICK_SPACING = 70; // Pixels.
const MIN_VISIBLE_PERIODS = 60;
const GAP_PERIODS = 1.5; // A longer interval between rows breaks the line.
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200];
const DAY = 86400;

function createScale([low, high], start, end) {
  return (value) => +(start + ((value - low) / (high - low)) * (end - start)).toFixed(1);
}

function listMultiples([low, high], step, offset = 0) {
  const first = Math.ceil((low - offset) / step);
  const length = Math.floor((high - offset) / step) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step + offset);
}

/** Return a padded range that contains `values`, and has a width even if they are constant. */
function computeRange(values) {
  const known = values.filter((value) => value != null);
  const [low, high] = known.length ? [Math.min(...known), Math.max(...known)] : [0, 1];
  const padding = Math.max(0.1 * (high - low), 1e-3 * Math.abs(high)) || 1;
  return [low - padding, high + padding];
}

/** Return [value, label] at two to five round values. */
function listValueTicks(range) {
  const minStep = (range[1] - range[0]) / 5;
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= minStep);
  const decimals = Math.max(0, -Math.floor(Math.log10(step)));
  return listMultiples(range, step).map((value) => {
    const isLong = decimals > 5 || Math.abs(value) >= 1e7;
    return [value, (isLong ? value.toExponential(1) : value.toFixed(decimals)).replace("-", "−")];
  });
}

function listTimeTicks(range, width) {
  const minStep = (range[1] - range[0]) / Math.max(2, (width - MARGIN.left) / MIN_TICK_SPACING);
  const step = TIME_STEPS.find((each) => each >= minStep) ?? DAY * Math.ceil(minStep / DAY);
  const offset = 60 * new Date(range[1] * 1000).getTimezoneOffset();
  return listMultiples(range, step, offset).map((time) => {
    if ((time - offset) % DAY === 0) return [time, formatDate(time)];
    return [time, step < 60 ? formatTime(time) : formatTime(time).slice(0, -3)];
  });
}

/** Return the axes. `draw(x, y)` returns [the elements below the grid, those above it]. */
function renderAxes({ label, width, height, xRange, xTicks, yRange, draw }) {
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const x = createScale(xRange, MARGIN.left, right);
  const y = createScale(yRange, bottom, MARGIN.top);
  const [background, foreground] = draw(x, y);
  const yTicks = listValueTicks(yRange);
  const gridLines = [
    ...yTicks.map(([value]) => `M${MARGIN.left} ${y(value)}H${right}`),
    ...xTicks.map(([value]) => `M${x(value)} ${MARGIN.top}V${bottom}`),
  ];
  const renderLabel = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, height, role: "img", "aria-label": label },
    svg("g", {}, background),
    svg("path", { class: "grid", d: gridLines.join("") }),
    svg(
      "g",
      {},
      yTicks.map(([value, text]) => renderLabel(text, MARGIN.left - 6, y(value) + 4, "end")),
      xTicks.map(([value, text]) =>
        renderLabel(text, x(value), height - 6, x(value) > right - 16 ? "end" : "middle"),
      ),
    ),
    svg("g", {}, foreground),
  );
}

function listSeries(chart, mode) {
  const { kind, name, setpoint } = chart;
  if (kind === "dial") return [{ label: "Dial", style: "output", read: (row) => row.dial }];
  const readSignal = (name) => (row) => row.readings[name];
  const readOutput = (row) => row.outputs[name];
  if (kind === "offset") return [{ label: "Offset", style: "output", read: readOutput }];
  if (kind === "setpoint") return [{ label: "Setpoint", style: "setpoint", read: readSignal(name) }];
  const label = kind === "action" ? "Actuator" : "Measured";
  const series = [{ label, style: "measured", read: readSignal(name) }];
  if (setpoint) series.push({ label: "Setpoint", style: "setpoint", read: readSignal(setpoint) });
  if (kind === "action" && mode !== "excite") {
    const label = mode === "shadow" ? "Leeway would set" : "Leeway";
    series.push({ label, style: "output", read: readOutput });
  }
  return series;
}

/** Return the intervals in which Leeway wrote its outputs, or was in a fault. */
function listSpans(rows, period) {
  const spans = [];
  for (const { time, state } of rows) {
    const style = FAULT_STATES.includes(state) ? "fault" : state === "active" ? "active" : null;
    const last = spans.at(-1);
    if (last?.style === style && time - last.end < GAP_PERIODS * period) last.end = time;
    else spans.push({ style, start: time - period, end: time });
  }
  return spans.filter((span) => span.style);
}

/** With `isStepped`, a value is held until the next row and not interpolated. */
function buildPath(rows, read, isStepped, period, x, y) {
  return rows
    .map((row, index) => {
      if (read(row) == null) return "";
      const last = rows[index - 1];
      const continues = last && read(last) != null && row.time - last.time < GAP_PERIODS * period;
      const [left, top] = [x(row.time), y(read(row))];
      if (!continues) return `M${left} ${top}h0`;
      return isStepped ? `H${left}V${top}` : `L${left} ${top}`;
    })
    .join("");
}

/**
 * Return the trend charts, and the time of the row whose values their legends show.
 * `cursorX` is the pointer's distance from the charts' left edge in pixels, or null.
 */
export function renderTrends({ charts, trend, status }, width, cursorX) {
  // After the clock was set back, older rows would overlap the newer ones.
  const start = trend.findLastIndex((row, index) => index && row.time <= trend[index - 1].time);
  const rows = trend.slice(Math.max(start, 0));
  if (!rows.length) return { elements: html("p", { class: "muted" }, "No period has been read yet.") };

  const { period, mode } = status;
  const end = rows.at(-1).time;
  const xRange = [Math.min(rows[0].time - period, end - MIN_VISIBLE_PERIODS * period), end];
  const getX = createScale(xRange, MARGIN.left, width - MARGIN.right);
  const getDistance = (row) => Math.abs(getX(row.time) - (cursorX ?? width));
  const selected = rows.reduce((best, row) => (getDistance(row) <= getDistance(best) ? row : best));
  const spans = listSpans(rows, period);
  const xTicks = listTimeTicks(xRange, width);

  // A node that the plan does not excite has only zeros.
  const outputNames = new Set(
    rows.flatMap((row) => Object.keys(row.outputs).filter((name) => row.outputs[name])),
  );
  const offsets = mode === "excite" ? [...outputNames].map((name) => ({ kind: "offset", name })) : [];
  const dial = rows.some((row) => row.dial != null) ? [{ kind: "dial", name: "Dial" }] : [];
  const figures = [...charts, ...offsets, ...dial].map((chart) => {
    const series = listSeries(chart, mode).filter(
      ({ style, read }) => style !== "output" || rows.some((row) => read(row) != null),
    );
    const format = chart.kind === "dial" ? formatDial : (value) => formatNumber(value, chart.unit);
    const title = chart.kind === "offset" ? `Offset of ${chart.name}` : chart.name;
    const values = series.flatMap(({ read }) => rows.map(read));
    const height = ["measurement", "action"].includes(chart.kind) ? 150 : 100;
    const bottom = height - MARGIN.bottom;
    const isStepped = ["action", "offset", "dial"].includes(chart.kind);
    const draw = (x, y) => [
      spans.map(({ style, start, end }) =>
        svg("path", { class: `span ${style}`, d: `M${x(start)} ${MARGIN.top}H${x(end)}V${bottom}H${x(start)}` }),
      ),
      [
        series.map(({ style, read }) =>
          svg("path", { class: `line ${style}`, d: buildPath(rows, read, isStepped, period, x, y) }),
        ),
        cursorX != null &&
          svg("path", { class: "cursor", d: `M${x(selected.time)} ${MARGIN.top}V${bottom}` }),
      ],
    ];
    const yRange = chart.kind === "dial" ? [-0.1, 1.1] : computeRange(values);
    return html(
      "figure",
      {},
      html(
        "figcaption",
        {},
        html("span", { class: "name" }, title),
        series.map(({ label, style, read }) =>
          html("span", { class: `legend ${style}` }, `${label} `, html("b", {}, format(read(selected)))),
        ),
      ),
      renderAxes({ label: `Trend of ${title}`, width, height, xRange, xTicks, yRange, draw }),
    );
  });
  const key = Object.entries({ active: "Leeway writing", fault: "Fault" })
    .filter(([style]) => spans.some((span) => span.style === style))
    .map(([style, label]) => html("span", { class: `legend span ${style}` }, label));
  return { elements: [figures, key.length && html("figcaption", {}, key)], time: selected.time };
}

/** Return each trial's score against its dial, with one standard error on either side. */
export function renderTrialChart(trials, width) {
  const getEnds = ({ score, error }) => [score - (error ?? 0), score + (error ?? 0)];
  const drawTrial = (trial, x, y) => {
    const [low, high] = getEnds(trial).map(y);
    const [cx, cy] = [x(trial.dial), y(trial.score)];
    return svg(
      "g",
      { class: trial.failed ? "trial fault" : "trial" },
      svg("path", { d: `M${cx} ${low}V${high}` }),
      trial.failed
        ? svg("rect", { x: cx - 3.5, y: cy - 3.5, width: 7, height: 7 })
        : svg("circle", { cx, cy, r: 3.5 }),
    );
  };
  return renderAxes({
    label: "The score of each trial against its dial",
    width,
    height: 150,
    xRange: [-0.03, 1.03],
    xTicks: [0, 0.25, 0.5, 0.75, 1].map((dial) => [dial, formatDial(dial)]),
    yRange: computeRange(trials.flatMap(getEnds)),
    draw: (x, y) => [[], trials.map((trial) => drawTrial(trial, x, y))],
  });
}
