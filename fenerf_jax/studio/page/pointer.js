// Pointer input on the two panels: painting, turning, panning and zooming.

/** @import { Panel, Point } from "./types.js" */
import { setPose, zoomPanel } from "./actions.js";
import { getLabelAt, PANELS, toMaskPoint } from "./canvases.js";
import { commitStep, updateGesture } from "./history.js";
import { decodeRuns, drawStroke, encodePaint, floodFill, getPixelIndex, overlayPaint, UNPAINTED } from "./paint.js";
import {
  getBrushFraction, getCommittedStep, getMaskPose, getMaskRequest, getPaintResolution, getPose, getStep,
  hasRequestedFrame, isPhotoShown,
} from "./selectors.js";
import { addAlert, state, update, waitUntil } from "./state.js";
import { getElement } from "./utils.js";

/** @typedef {(event: PointerEvent) => void} MoveHandler */

const RADIANS_PER_PANEL_WIDTH = 1.6;
const MIN_TURN_PIXELS = 3;
const WHEEL_PIXELS_PER_DOUBLING = 300, PIXELS_PER_WHEEL_LINE = 30;

const decodeCurrentPaint = () => decodeRuns(getStep().paint?.runs ?? "", getPaintResolution());

/** @type {(panel: Panel, client: Point) => Point} */
function toViewportPoint(panel, { x, y }) {
  const { left, top, width, height } = getElement(`${panel}-viewport`).getBoundingClientRect();
  return { x: (x - left) / width, y: (y - top) / height };
}

/** @type {(start: PointerEvent) => MoveHandler} */
function startTurning(start) {
  const { yaw, pitch } = getPose(), gain = RADIANS_PER_PANEL_WIDTH / getElement("view-viewport").clientWidth;
  return ({ x, y }) => {
    if (!state.isTurning && Math.hypot(x - start.x, y - start.y) < MIN_TURN_PIXELS) return;
    update({ isTurning: true });
    setPose(yaw - gain * (x - start.x), pitch + gain * (y - start.y));
  };
}

/** @type {(start: PointerEvent) => MoveHandler} A stroke needs no labels, so it never waits for the server. */
function startStroke(start) {
  const label = state.tool === "erase" ? UNPAINTED : state.label;
  let last = toMaskPoint(start), ids = decodeCurrentPaint(), pose = getMaskPose(), step = getCommittedStep();
  /** @type {MoveHandler} */
  const extendStroke = (event) => {
    // A shortcut can apply or undo in the middle of a stroke.
    if (step !== getCommittedStep()) [ids, pose, step] = [decodeCurrentPaint(), getMaskPose(), getCommittedStep()];
    const samples = event.getCoalescedEvents?.() ?? [];
    for (const next of [...samples, event].map(toMaskPoint)) {
      drawStroke(ids, last, next, getBrushFraction(), label);
      last = next;
    }
    updateGesture({ paint: encodePaint(ids, pose) });
  };
  extendStroke(start);
  return extendStroke;
}

/** Returns the mask's labels once they have loaded, or reports that the click no longer applies. */
async function waitForLabels() {
  const getKey = () => JSON.stringify(getMaskRequest()), key = getKey();
  await waitUntil(() => getKey() !== key || (hasRequestedFrame("mask") && !state.gesture));
  const labels = getKey() === key ? state.frames.mask?.frame?.labels : null;
  if (!labels) addAlert("The mask changed before it had loaded, so your click was not applied; click again.");
  return labels;
}

/** @param {Point} point */
async function fillRegion(point) {
  const { label } = state, labels = await waitForLabels();
  const ids = decodeCurrentPaint(), start = getPixelIndex(ids, point);
  if (!labels || start === undefined) return;
  floodFill(ids, overlayPaint(labels, ids), start, label);
  commitStep({ paint: encodePaint(ids, getMaskPose()) });
}

/** @param {Point} point */
async function pickClass(point) {
  const label = (await waitForLabels()) ? getLabelAt(point) : undefined;
  if (label !== undefined) update({ label, tool: state.tool === "pick" ? "brush" : state.tool });
}

/** @type {(panel: Panel, start: PointerEvent) => MoveHandler | "pan" | undefined} */
function startDrag(panel, start) {
  if (start.button || state.isSpaceDown || state.tool === "pan") return "pan";
  if (panel === "view") return isPhotoShown() && state.zooms.view.scale > 1 ? "pan" : startTurning(start);
  if (state.tool === "pick" || start.altKey) return void pickClass(toMaskPoint(start));
  if (state.tool === "fill") return void fillRegion(toMaskPoint(start));
  return startStroke(start);
}

/** @type {(panel: Panel, pointers: Map<number, Point>) => Point & {distance: number}} */
function measurePinch(panel, pointers) {
  const [a, b = a] = pointers.values(), center = { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 };
  return { ...toViewportPoint(panel, center), distance: Math.hypot(a.x - b.x, a.y - b.y) || 1 };
}

/** @param {Panel} panel */
function bindPanel(panel) {
  const viewport = getElement(`${panel}-viewport`);
  /** @type {Map<number, Point>} */
  const pointers = new Map();
  /** @type {ReturnType<typeof startDrag>} */
  let drag;
  viewport.onpointerdown = (event) => {
    viewport.focus({ preventScroll: true }); // Commits a number field or a color picker first.
    viewport.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
    // A second finger starts a pinch, so the first one's dab was not meant as paint.
    if (pointers.size > 1) update({ gesture: null, isTurning: false });
    drag = pointers.size > 1 ? "pan" : startDrag(panel, event);
  };
  viewport.onpointermove = (event) => {
    if (panel === "mask") update({ pointer: { x: event.x, y: event.y } });
    if (!pointers.has(event.pointerId)) return;
    if (drag !== "pan") return drag?.(event);
    const from = measurePinch(panel, pointers), to = measurePinch(panel, pointers.set(event.pointerId, event));
    zoomPanel(panel, to.distance / from.distance, from, to);
  };
  viewport.onpointerup = viewport.onpointercancel = (event) => {
    if (!pointers.delete(event.pointerId)) return;
    update({ isTurning: false });
    commitStep();
  };
  viewport.onpointerleave = () => update({ pointer: null });
  viewport.oncontextmenu = (event) => event.preventDefault();
  viewport.addEventListener("wheel", (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? PIXELS_PER_WHEEL_LINE : 1);
    zoomPanel(panel, 2 ** (-pixels / WHEEL_PIXELS_PER_DOUBLING), toViewportPoint(panel, event));
  }, { passive: false });
}

export const bindPointer = () => PANELS.forEach(bindPanel);
