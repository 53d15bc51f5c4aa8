// The operator's page. It polls the service, so a hung service is noticed as quickly as a stopped one.
// File names, class names and errors are untrusted: they reach the document through textContent only.

import { fetchJson, fetchObjectUrl, getToken, setToken } from "./api.js";
import { formatDetection, getColoredDetections, Viewer } from "./viewer.js";

const POLL_INTERVAL_MS = 400;
const IMAGE_TIMEOUT_MS = 30000;
const TOAST_DURATION_MS = 5000;
// A decision this soon after the page changed the scan on its own was meant for the previous scan.
const REACTION_TIME_MS = 300;
// Zooming in on a scan that needs no review holds it until the operator has been idle for this long.
const HOLD_DURATION_MS = 20000;

const getElement = (id) => document.getElementById(id);
const viewer = new Viewer(() => {
  if (state.displayed) holdScan(state.displayed);
});
const state = {
  status: null,
  isOnline: false,
  lastContactTime: new Date(),
  requestCount: 0, // identifies the newest status request, so that an older response is dropped
  selected: null, // the record to display
  displayed: null, // the record whose image is on screen; decisions apply to this one
  holdUntil: 0, // before this time, the selection does not follow the line
  decideAfter: 0,
  isLoadingImage: false,
  isReviewing: false,
  undoStack: [],
  audioContext: null,
  toastTimer: null,
};

function createElement(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

function isPressed(id) {
  return getElement(id).ariaPressed === "true";
}

function formatTime(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  const dateOptions = isToday ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString([], { ...dateOptions, hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
}

function formatAge(milliseconds) {
  const seconds = Math.max(0, Math.floor(milliseconds / 1000));
  if (seconds < 60) return `${seconds} s ago`;
  return seconds < 3600 ? `${Math.floor(seconds / 60)} min ago` : `${Math.floor(seconds / 3600)} h ago`;
}

function formatPercent(fraction) {
  return `${(fraction * 100).toFixed(1)}%`;
}

function showToast(message, isError = false) {
  const toast = getElement("toast");
  Object.assign(toast, { textContent: message, hidden: false, className: isError ? "error" : "" });
  clearTimeout(state.toastTimer);
  state.toastTimer = setTimeout(() => (toast.hidden = true), TOAST_DURATION_MS);
}

function playTone(frequency) {
  if (!isPressed("sound")) return;
  const context = (state.audioContext ??= new AudioContext());
  context.resume();
  const oscillator = new OscillatorNode(context, { frequency });
  oscillator.connect(new GainNode(context, { gain: 0.2 })).connect(context.destination);
  oscillator.start();
  oscillator.stop(context.currentTime + 0.25);
}

// Polling

async function pollStatus() {
  try {
    if (!getElement("login").open && !state.isReviewing) await refreshStatus();
  } finally {
    setTimeout(pollStatus, POLL_INTERVAL_MS);
  }
}

async function refreshStatus({ isAutomatic = true } = {}) {
  const requestNumber = ++state.requestCount;
  let status;
  try {
    status = await fetchJson("v1/status");
  } catch (error) {
    if (error.status === 401) {
      getElement("login-error").hidden = !getToken();
      getElement("login").showModal();
    } else if (state.isOnline) {
      playTone(220);
    }
    return setOnline(false);
  }
  if (requestNumber !== state.requestCount) return;
  const lastSeenId = state.status ? (state.status.recent[0]?.id ?? 0) : Infinity;
  if ([...status.recent, ...status.pending].some((scan) => scan.id > lastSeenId && scan.review === "pending")) playTone(880);
  if (!countPending() && status.pending.length) state.holdUntil = 0; // a first alarm interrupts browsing
  state.status = status;
  state.lastContactTime = new Date();
  updateSelection(isAutomatic);
  renderHeader();
  setOnline(true);
}

function setOnline(isOnline) {
  state.isOnline = isOnline;
  document.body.classList.toggle("online", isOnline);
  document.body.classList.toggle("offline", !isOnline);
  getElement("offline").hidden = isOnline;
  setText("connection", isOnline ? "Live" : "Offline");
  setText("offline-since", formatTime(state.lastContactTime));
  const pendingCount = countPending();
  document.title = `${isOnline ? (pendingCount ? `(${pendingCount}) ` : "") : "OFFLINE: "}Crowd-YOLO`;
  renderControls();
}

function countPending() {
  const counts = state.status?.pending_counts;
  return counts ? counts.alarm + counts.unread : 0;
}

// Selection

/** A pending scan stays selected until it is reviewed. Otherwise: the oldest pending scan, else the newest scan. */
function updateSelection(isAutomatic) {
  const { pending, recent } = state.status;
  const current = [...pending, ...recent].find((scan) => scan.id === state.selected?.id);
  // Only the oldest pending scans are listed. One beyond them has not been reviewed just because it is absent.
  const isBeyondList = state.selected?.review === "pending" && pending.length < countPending() && state.selected.id > pending.at(-1)?.id;
  const isPending = current ? current.review === "pending" : isBeyondList;
  const isHeld = state.selected && state.selected.review !== "pending" && Date.now() < state.holdUntil;
  selectScan(isPending || isHeld ? (current ?? state.selected) : (pending[0] ?? recent[0] ?? null), isAutomatic);
}

function selectScan(scan, isAutomatic = false) {
  if (scan?.id !== state.selected?.id) state.holdUntil = 0;
  state.selected = scan;
  renderList("pending", state.status.pending);
  renderList("recent", state.status.recent);
  displaySelection(isAutomatic);
}

function holdScan(scan) {
  selectScan(scan);
  state.holdUntil = Date.now() + HOLD_DURATION_MS;
  renderControls();
}

function resumeLive() {
  state.selected = null;
  state.holdUntil = 0;
  viewer.fitImage();
  if (state.status) updateSelection(false);
}

function moveSelection(step) {
  if (!state.status) return;
  const listId = state.selected?.review === "pending" ? "pending" : "recent";
  const scans = state.status[listId];
  const index = scans.findIndex((scan) => scan.id === state.selected?.id) + step;
  if (!scans[index]) return;
  holdScan(scans[index]);
  getElement(listId).children[index].scrollIntoView({ block: "nearest" });
}

async function loadImage(scan) {
  const unreadMessage = scan.error && "This scan could not be read. Inspect the parcel, or scan it again.";
  if (!scan.has_image) return { message: unreadMessage ?? "No image is stored for this scan" };
  try {
    const image = new Image();
    image.src = (await fetchObjectUrl(`v1/scans/${scan.id}/image`, IMAGE_TIMEOUT_MS)).url;
    await image.decode();
    return { image };
  } catch (error) {
    return { message: unreadMessage ?? `The image cannot be shown: ${error.message}`, shouldRetry: !error.status };
  }
}

/** Loads one image at a time, and changes the image and its heading together. */
async function displaySelection(isAutomatic) {
  const scan = state.selected;
  // Ids start again if the service is restarted on another records directory, so the time is compared too.
  if (scan && scan.id === state.displayed?.id && scan.time === state.displayed.time && !state.displayed.shouldRetry) {
    state.displayed = scan;
    renderHeading();
  } else if (scan && !state.isLoadingImage) {
    state.isLoadingImage = true;
    renderControls();
    const { image, message, shouldRetry } = await loadImage(scan);
    state.isLoadingImage = false;
    if (state.selected?.id === state.displayed?.id && state.selected?.id !== scan.id) {
      URL.revokeObjectURL(image?.src); // the operator went back to the scan on screen
    } else {
      if (isAutomatic && state.displayed?.review) state.decideAfter = Date.now() + REACTION_TIME_MS;
      state.displayed = { ...scan, shouldRetry };
      viewer.showImage(image, getColoredDetections(scan), message);
      renderHeading();
      renderFindings();
      if (state.selected?.id !== scan.id) displaySelection(isAutomatic);
    }
  }
  renderControls();
}

// Reviews

function canReview(review) {
  const scan = state.displayed;
  if (!state.isOnline || state.isReviewing || !scan || scan.id !== state.selected?.id) return false;
  return scan.review !== review && (scan.verdict === "alarm" || (scan.verdict === "unread" && review === "acknowledged"));
}

/** Runs `change`, which sends a request, while polling is paused. */
async function applyChange(change) {
  state.isReviewing = true;
  state.requestCount++;
  renderControls();
  try {
    await change();
  } catch (error) {
    showToast(`Not saved: ${error.message}`, true);
  }
  await refreshStatus({ isAutomatic: false }).finally(() => (state.isReviewing = false));
  renderControls();
}

function sendReview(scan, review) {
  return fetchJson(`v1/scans/${scan.id}/review`, { method: "PUT", body: { review } });
}

async function reviewScan(review) {
  if (Date.now() < state.decideAfter) return;
  const scan = state.displayed;
  await applyChange(async () => {
    await sendReview(scan, review);
    state.undoStack = [...state.undoStack.slice(-49), scan];
    state.selected = null;
    showToast(`${scan.file_name}: ${review}`);
  });
}

async function undoReview() {
  const scan = state.undoStack.at(-1);
  await applyChange(async () => {
    holdScan(await sendReview(scan, scan.review));
    state.undoStack.pop();
    showToast(`${scan.file_name}: ${scan.review} again`);
  });
}

async function acknowledgeAll(verdict) {
  const { pending_counts: counts, recent } = state.status;
  if (!confirm(`Acknowledge ${counts[verdict]} ${verdict} scans without viewing them?`)) return;
  await applyChange(() => fetchJson("v1/scans/acknowledge", { method: "POST", body: { verdict, last_id: recent[0].id } }));
}

async function downloadFile(path, fileName) {
  getElement("exports").hidePopover();
  showToast(`Preparing ${fileName}`);
  try {
    const { url, headers } = await fetchObjectUrl(path, Infinity);
    Object.assign(document.createElement("a"), { href: url, download: fileName }).click();
    setTimeout(() => URL.revokeObjectURL(url), 60000);
    const missingCount = Number(headers.get("X-Missing-Images"));
    showToast(`Exported ${fileName}${missingCount ? `, without ${missingCount} scans whose images are no longer stored` : ""}`);
  } catch (error) {
    showToast(`Not exported: ${error.message}`, true);
  }
}

// Rendering

function renderHeader() {
  const { alarm_rate: rate, model, problems, recent, time, waiting_file_count: backlog, label_formats: formats } = state.status;
  const { alarm_count: alarmCount, scan_count: scanCount, calibrated } = rate;
  setText("alarm-rate", scanCount ? formatPercent(alarmCount / scanCount) : "–");
  setText("rate-window", scanCount ? `(${alarmCount} of last ${scanCount})` : "");
  setText("calibrated-rate", calibrated === null ? "none" : formatPercent(calibrated) + (rate.is_estimate ? " (estimate)" : ""));
  // High means three binomial standard deviations above the calibrated rate.
  const expectedCount = calibrated * scanCount;
  const isHigh = calibrated !== null && alarmCount > expectedCount + 3 * Math.sqrt(expectedCount * (1 - calibrated)) + 1;
  getElement("rate-metric").classList.toggle("high", isHigh);
  setText("last-scan", recent.length ? formatAge(new Date(time) - new Date(recent[0].time)) : "–");
  setText("backlog", String(backlog));
  getElement("backlog-metric").hidden = backlog < 10;
  setText("model", model);
  setText("problems", problems.map((problem) => `Service problem: ${problem}`).join("\n"));
  getElement("problems").hidden = !problems.length;
  setText("pending-count", String(countPending()));
  getElement("pending-panel").classList.toggle("has-pending", countPending() > 0);
  for (const [verdict, count] of Object.entries(state.status.pending_counts)) {
    setText(`acknowledge-${verdict}`, `Acknowledge ${count} ${verdict === "alarm" ? "alarms" : verdict}`);
    getElement(`acknowledge-${verdict}`).hidden = count < 10;
  }
  if (!getElement("export-format").length) getElement("export-format").append(...formats.map((name) => new Option(name)));
}

function summarizeScan(scan) {
  const classes = [...Map.groupBy(scan.detections, (detection) => detection.category)];
  const findings = scan.error ?? classes.map(([name, { length }]) => (length > 1 ? `${name} ×${length}` : name)).join(", ");
  return scan.review && scan.review !== "pending" ? `${scan.review} · ${findings}` : findings;
}

/** Rows are reused, so that an update does not interrupt a click or a scroll. */
function renderList(id, scans) {
  const list = getElement(id);
  const getKey = (scan) => `${scan.id} ${scan.review} ${formatTime(scan.time)}`;
  const keys = new Set(scans.map(getKey));
  for (const row of [...list.children]) if (!keys.has(row.dataset.key)) row.remove();
  scans.forEach((scan, index) => {
    if (list.children[index]?.dataset.key !== getKey(scan)) {
      const row = document.createElement("li");
      Object.assign(row.dataset, { key: getKey(scan), verdict: scan.verdict });
      row.title = scan.file_name;
      row.append(
        createElement("span", "badge", scan.verdict),
        createElement("span", "name", scan.file_name),
        createElement("span", "time", formatTime(scan.time)),
        createElement("span", "summary", summarizeScan(scan)),
      );
      list.insertBefore(row, list.children[index] ?? null);
    }
    list.children[index].onclick = () => holdScan(scan);
    list.children[index].ariaCurrent = String(scan.id === state.selected?.id);
  });
}

function renderHeading() {
  const scan = state.displayed;
  getElement("viewer").dataset.verdict = scan.verdict;
  setText("verdict", scan.review && scan.review !== "pending" ? `${scan.verdict} · ${scan.review}` : scan.verdict);
  setText("file-name", scan.file_name);
  setText("scan-time", `#${scan.id} · ${formatTime(scan.time)}`);
}

function renderFindings() {
  const scan = state.displayed;
  const buttons = getColoredDetections(scan).map((detection) => {
    const button = createElement("button", "", formatDetection(detection));
    button.style.setProperty("--class-color", detection.color);
    button.title = "Zoom to this detection";
    button.onclick = () => viewer.zoomToDetection(detection);
    return button;
  });
  const text = scan.error ? `Not screened: ${scan.error}` : "No restricted item detected";
  getElement("findings").replaceChildren(...(buttons.length ? buttons : [text]));
}

function renderControls() {
  getElement("confirm").disabled = !canReview("confirmed");
  getElement("dismiss").disabled = !canReview("dismissed");
  getElement("acknowledge").disabled = !canReview("acknowledged");
  getElement("undo").disabled = !state.isOnline || state.isReviewing || !state.undoStack.length;
  getElement("resume").hidden = state.selected?.review === "pending" || Date.now() >= state.holdUntil;
}

// Input

function addToggle(id, onChange) {
  getElement(id).onclick = () => {
    getElement(id).ariaPressed = String(!isPressed(id));
    onChange(isPressed(id));
  };
}

addToggle("toggle-boxes", (isOn) => viewer.setBoxesVisible(isOn));
addToggle("enhance", (isOn) => viewer.setEnhanced(isOn));
addToggle("sound", () => playTone(880));

const CLICK_HANDLERS = {
  "confirm": () => reviewScan("confirmed"),
  "dismiss": () => reviewScan("dismissed"),
  "acknowledge": () => reviewScan("acknowledged"),
  "undo": undoReview,
  "resume": resumeLive,
  "zoom-in": () => viewer.zoomBy(1.5),
  "zoom-out": () => viewer.zoomBy(1 / 1.5),
  "zoom-fit": () => viewer.fitImage(),
  "acknowledge-alarm": () => acknowledgeAll("alarm"),
  "acknowledge-unread": () => acknowledgeAll("unread"),
  "export-records": () => downloadFile("v1/scans.csv", "scans.csv"),
  "export-dismissed": () => downloadFile("v1/exports/dismissed.zip", "dismissed.zip"),
  "export-confirmed": () => downloadFile(`v1/exports/confirmed.zip?format=${getElement("export-format").value}`, "confirmed.zip"),
};
for (const [id, handler] of Object.entries(CLICK_HANDLERS)) getElement(id).onclick = handler;

const BUTTON_IDS_BY_KEY = {
  "c": "confirm", "d": "dismiss", "a": "acknowledge", "u": "undo", "b": "toggle-boxes", "e": "enhance", "s": "sound",
  "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", "0": "zoom-fit", "escape": "resume",
};
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select") || getElement("login").open) return;
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  // With an input method or a non-Latin layout, the physical key gives the letter.
  const key = /^[ -~]$|^Escape$/.test(event.key) ? event.key : event.code.replace(/^Key/, "");
  const buttonId = BUTTON_IDS_BY_KEY[key.toLowerCase()];
  if (!step && !buttonId) return;
  if (step) {
    event.preventDefault();
    moveSelection(step);
  } else if (!event.repeat || buttonId.startsWith("zoom")) {
    // A key that is held down must not review the whole queue.
    getElement(buttonId).click();
  }
});

getElement("login").addEventListener("submit", () => {
  setToken(getElement("token").value.trim());
  getElement("token").value = "";
});

pollStatus();
