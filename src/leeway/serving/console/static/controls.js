// The dial, and taking over from the autopilot or pausing a plant test.

import { getControllerPath } from "./api.js";
import { confirmCommand } from "./dialogs.js";
import { getElement, html, updateChildren } from "./dom.js";
import { DIAL_SOURCE_LABELS, formatDial, formatDuration } from "./format.js";

const [slider, number] = ["dial-slider", "dial-number"].map(getElement);
let status = null;
let isEdited = false; // The inputs hold a dial that has not been sent, which a refresh must keep.

const isRunningTrials = ({ mode, done }) => mode === "trial" && !done;

function describeCommands({ name, mode, dial, done }) {
  if (mode === "excite") {
    return {
      "take-over": {
        label: "Pause the test",
        title: `Pause the test of ${name}?`,
        text: "Leeway stops adding offsets. The plan keeps its position.",
      },
      "hand-back": {
        label: "Resume the test",
        title: `Resume the test of ${name}?`,
        text: "Leeway adds the plan's offsets again, while the plant enables it.",
      },
    };
  }
  const isTrial = isRunningTrials({ mode, done });
  return {
    "take-over": {
      label: isTrial ? "Take over from the autopilot" : "Take over the dial",
      title: `Take over the dial of ${name}?`,
      text:
        `The dial, now ${formatDial(dial)}, is held until someone changes it or hands it back, ` +
        `even after a restart.${isTrial ? " The trials stop meanwhile." : ""}`,
    },
    "hand-back": {
      label: isTrial ? "Hand back to the autopilot" : "Hand back the dial",
      title: `Hand back the dial of ${name}?`,
      text: isTrial
        ? "The autopilot resumes its trials, and moves the dial by itself."
        : "The dial returns to its configured, tuned or recommended value.",
    },
  };
}

function renderSuggestion({ suggestion }) {
  if (!suggestion) return null;
  const dial = formatDial(suggestion.dial);
  let title = `Trial of dial ${dial}${suggestion.dial ? " against 0" : ""}`;
  if (suggestion.final) title = `The trials have ended at dial ${dial}`;
  return [html("h3", {}, title), html("p", { class: "muted small" }, suggestion.reason)];
}

function renderProgress({ progress, period, mode, state, done, taken_over: isTakenOver }) {
  if (!progress || done) return null;
  const { completed, total } = progress;
  const label = mode === "excite" ? "Plan" : "Trial";
  const remaining = formatDuration(Math.max(total - completed, 0) * period);
  const outlook = state === "active" && !isTakenOver ? `${remaining} left` : "on hold";
  return [
    html("progress", { value: completed, max: total, "aria-label": label }),
    html("p", { class: "muted small" }, `${label}: ${completed} of ${total} periods, ${outlook}`),
  ];
}

export function resetControls() {
  isEdited = false;
  getElement("dial-error").textContent = "";
}

export function renderControls(detail, isOffline) {
  ({ status } = detail);
  const [hasDial, isTest] = [status.dial != null, status.mode === "excite"];
  getElement("controls").hidden = !hasDial && !isTest;
  updateChildren(
    getElement("control-status"),
    html("h2", {}, isTest ? "Plant test" : "Dial"),
    hasDial &&
      html(
        "div",
        { class: "headline" },
        html("span", { class: "dial-value" }, formatDial(status.dial)),
        html("span", { class: "muted" }, DIAL_SOURCE_LABELS[status.dial_source]),
      ),
    renderSuggestion(status),
    renderProgress(status),
    isTest && status.done && html("p", {}, "The plan has ended."),
  );

  getElement("dial-form").hidden = !hasDial;
  slider.max = number.max = status.max_dial ?? 1;
  getElement("dial-limit").textContent = `Limit ${formatDial(status.max_dial ?? 1)}`;
  if (!isEdited && document.activeElement !== number) {
    slider.value = status.dial ?? 0;
    number.value = hasDial ? formatDial(status.dial) : "";
  }
  const isLocked = isOffline || detail.read_only;
  slider.disabled = number.disabled = getElement("set-dial").disabled = isLocked;
  for (const [id, { label }] of Object.entries(describeCommands(status))) {
    const applies = (id === "hand-back") === status.taken_over && (isTest ? !status.done : hasDial);
    Object.assign(getElement(id), { hidden: !applies, disabled: isLocked });
    updateChildren(getElement(id), label);
  }

  let note = "To return the loop to the plant's own controller, switch off its enable at the plant.";
  if (isTest) note = "Switching off the enable at the plant also stops the test.";
  if (status.mode === "shadow") note = "In shadow mode, nothing here affects the plant.";
  if (detail.read_only) note = "Read-only: the service was started without a token.";
  updateChildren(getElement("control-note"), note);
}

/** Return why the dial cannot be set, or an empty string. */
function validateDial(dial) {
  const [low, high] = [status.min_dial ?? 0, status.max_dial ?? 1];
  if (dial === 0 || (dial >= low && dial <= high)) return "";
  if (high === 0) return "Only 0 is allowed.";
  return `Enter ${low > 0 ? "0, or " : ""}a number from ${formatDial(low)} to ${formatDial(high)}.`;
}

/** Attach the event handlers. `refresh` is called after each command. */
export function initializeControls(refresh) {
  async function sendCommand(command, request) {
    await confirmCommand({ ...request, path: `${getControllerPath(status.name)}/${command}` });
    resetControls();
    document.activeElement.blur(); // A focused input would keep a dial that was not sent.
    refresh();
  }
  slider.oninput = () => {
    isEdited = true;
    const dial = Math.min(Math.round(slider.valueAsNumber * 100) / 100, status.max_dial ?? 1);
    number.value = formatDial(dial);
  };
  number.oninput = () => {
    isEdited = true;
    slider.value = number.valueAsNumber || 0;
  };
  getElement("dial-form").onsubmit = (event) => {
    event.preventDefault();
    const dial = number.valueAsNumber;
    const error = validateDial(dial);
    getElement("dial-error").textContent = error;
    if (error) return;
    sendCommand("dial", {
      title: `Set the dial of ${status.name} to ${formatDial(dial)}?`,
      text:
        `It is now ${formatDial(status.dial)}. The new value applies from the next period until ` +
        `it is handed back.${isRunningTrials(status) ? " The trials stop meanwhile." : ""}`,
      body: { dial },
    });
  };
  for (const id of ["take-over", "hand-back"]) {
    getElement(id).onclick = () => sendCommand(id, describeCommands(status)[id]);
  }
}
