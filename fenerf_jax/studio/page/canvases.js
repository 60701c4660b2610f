// Draws the frames and the paint, and maps between the mask and the screen.

/** @import { Frame, Paint, Panel, Point } from "./types.js" */
import { decodeRuns, getPixelIndex, UNPAINTED } from "./paint.js";
import { getBrushFraction, getStep, hasRequestedFrame } from "./selectors.js";
import { state } from "./state.js";
import { getClassName } from "./texts.js";
import { getElement, queryElement, setText, skipRepeatedCalls } from "./utils.js";

/** @type {Panel[]} */
export const PANELS = ["mask", "view"];
const LABEL_ALPHA = 60, OUTLINE_ALPHA = 230, PAINT_ALPHA = 190;

/** @type {Uint8Array | null} The decoded ids of the paint that is drawn. */
let paintIds = null;

/** @type {(id: string, size: {width: number, height: number}) => CanvasRenderingContext2D} */
function getClearedContext(id, { width, height }) {
  const canvas = queryElement(`#${id}`, HTMLCanvasElement);
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  if (canvas.width === width && canvas.height === height) context.clearRect(0, 0, width, height);
  else Object.assign(canvas, { width, height });
  return context;
}

/** @type {(id: string, frame: Frame | null | undefined) => void} */
function drawImage(id, frame) {
  const context = getClearedContext(id, frame?.image ?? { width: 1, height: 1 });
  if (frame) context.drawImage(frame.image, 0, 0);
}

/** @type {(id: string, ids: Uint8Array | null | undefined, alpha: number, clearLabel: number) => void} */
function drawLabels(id, ids, alpha, clearLabel) {
  const resolution = Math.sqrt(ids?.length ?? 1), image = new ImageData(resolution, resolution);
  const [fills, outlines] = [alpha, OUTLINE_ALPHA].map((a) => (
    new Uint32Array(Uint8Array.from(state.info.classes.flatMap(([, rgb]) => [...rgb, a])).buffer)
  ));
  const pixels = new Uint32Array(image.data.buffer);
  for (let i = 0; ids && i < ids.length; i++) {
    const label = ids[i];
    const isInterior = label === ids[i + 1] && label === ids[i + resolution];
    if (label !== clearLabel) pixels[i] = (isInterior ? fills : outlines)[label];
  }
  getClearedContext(id, image).putImageData(image, 0, 0);
}

const drawView = skipRepeatedCalls(drawImage), drawPartner = skipRepeatedCalls(drawImage);

const drawMask = skipRepeatedCalls((/** @type {Frame | null | undefined} */ frame) => {
  drawImage("mask", frame);
  drawLabels("mask-labels", frame?.labels, LABEL_ALPHA, 0);
});

const drawPaint = skipRepeatedCalls((/** @type {Paint | null} */ paint) => {
  paintIds = paint && decodeRuns(paint.runs, paint.resolution);
  drawLabels("mask-paint", paintIds, PAINT_ALPHA, UNPAINTED);
});

/** Returns the mask's square on the screen. It is centered in its canvas element, which zooms. */
function getMaskSquare() {
  const { left, top, width, height } = getElement("mask").getBoundingClientRect(), size = Math.min(width, height);
  return { left: left + (width - size) / 2, top: top + (height - size) / 2, size };
}

/** @type {(client: Point) => Point} Converts client coordinates to fractions of the mask's width. */
export function toMaskPoint({ x, y }) {
  const { left, top, size } = getMaskSquare();
  return { x: (x - left) / size, y: (y - top) / size };
}

/** @type {(point: Point) => number | undefined} The class at a mask point, with the paint on top. */
export function getLabelAt(point) {
  const labels = hasRequestedFrame("mask") ? state.frames.mask?.frame?.labels : null;
  return [paintIds, labels]
    .map((ids) => ids?.[getPixelIndex(ids, point) ?? -1])
    .find((label) => label !== undefined && label !== UNPAINTED);
}

function renderCursor() {
  const { pointer } = state, cursor = getElement("cursor");
  const label = pointer ? getLabelAt(toMaskPoint(pointer)) : undefined;
  setText(getElement("hovered-class"), label === undefined ? "" : getClassName(label));
  cursor.hidden = !pointer || state.isSpaceDown || !["brush", "erase"].includes(state.tool);
  if (!pointer) return;
  const { left, top } = getElement("mask-viewport").getBoundingClientRect();
  const width = `${getBrushFraction() * getMaskSquare().size}px`;
  Object.assign(cursor.style, { left: `${pointer.x - left}px`, top: `${pointer.y - top}px`, width });
}

export function renderCanvases() {
  const { view, mask, partner } = state.frames;
  drawView("view", view?.frame);
  drawPartner("partner-view", partner?.frame);
  drawMask(mask?.frame);
  drawPaint(getStep().paint);
  for (const panel of PANELS) {
    const { scale, x, y } = state.zooms[panel];
    getElement(`${panel}-stage`).style.transform = `translate(${100 * x}%, ${100 * y}%) scale(${scale})`;
  }
  getElement("mask-viewport").classList.toggle("stale", !hasRequestedFrame("mask"));
  getElement("mask-viewport").classList.toggle("panning", state.isSpaceDown || state.tool === "pan");
  renderCursor();
}
