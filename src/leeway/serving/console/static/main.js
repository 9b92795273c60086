// Routes by the URL's fragment, polls the service, and marks the page when its data is stale.

import { fetchJson, getControllerPath, getCredentials, signOut } from "./api.js";
import { initializeControls, renderControls, resetControls } from "./controls.js";
import { renderDetail } from "./detail.js";
import { promptSignIn } from "./dialogs.js";
import { getElement, updateChildren } from "./dom.js";
import { formatTime } from "./format.js";
import { renderOverview } from "./overview.js";

const POLL_INTERVAL_MS = 1000;

let page = null; // { view, data, time } of the last response.
let isOffline = false;
let cursorX = null;
let requestNumber = 0;
let pollTimer;

function getControllerName() {
  const encoded = location.hash.replace(/^#\/?/, "");
  try {
    return decodeURIComponent(encoded);
  } catch {
    return encoded;
  }
}

function renderHeader() {
  const credentials = getCredentials();
  const isReadOnly = page?.data?.read_only ?? false;
  getElement("sign-in").hidden = Boolean(credentials) || isReadOnly || !page;
  getElement("sign-out").hidden = !credentials;
  updateChildren(getElement("operator"), isReadOnly ? "Read-only" : credentials?.operator);
  updateChildren(getElement("freshness"), page && !isOffline && `Live ${formatTime(page.time)}`);
  document.body.classList.toggle("offline", isOffline);
  getElement("offline").hidden = !isOffline;
  updateChildren(
    getElement("offline"),
    `No connection to Leeway.${page ? ` This page shows ${formatTime(page.time)}.` : ""} Retrying.`,
  );
}

function renderPage() {
  renderHeader();
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== page?.view;
  if (page?.view === "overview") renderOverview(page.data);
  if (page?.view === "detail") {
    renderDetail(page.data, cursorX);
    renderControls(page.data, isOffline);
  }
  if (isOffline) document.title = "No connection · Leeway";
}

async function refreshPage() {
  clearTimeout(pollTimer);
  const [name, number] = [getControllerName(), ++requestNumber];
  let result = null;
  try {
    const data = await fetchJson(name ? getControllerPath(name) : "controllers");
    result = { view: name ? "detail" : "overview", data };
  } catch (error) {
    if (name && error.status === 404) result = { view: "missing" };
  }
  if (number !== requestNumber) return; // A later request has replaced this one.
  isOffline = !result;
  if (result) page = { ...result, time: Date.now() / 1000 };
  pollTimer = setTimeout(refreshPage, POLL_INTERVAL_MS);
  renderPage();
}

addEventListener("hashchange", () => {
  // The previous controller's buttons must not remain under the next one's address.
  page = cursorX = null;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  resetControls();
  renderPage();
  refreshPage();
});
addEventListener("resize", renderPage);
document.addEventListener("visibilitychange", refreshPage); // Hidden tabs' timers are throttled.
getElement("filter").oninput = renderPage;
getElement("sign-in").onclick = () => promptSignIn().then(renderPage);
getElement("sign-out").onclick = () => {
  signOut();
  renderPage();
};
getElement("trends").onpointermove = getElement("trends").onpointerleave = (event) => {
  const { left } = event.currentTarget.getBoundingClientRect();
  cursorX = event.type === "pointerleave" ? null : event.clientX - left;
  renderPage();
};
initializeControls(refreshPage);
refreshPage();
