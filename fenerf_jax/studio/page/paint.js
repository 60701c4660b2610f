// Square arrays of class ids. There is no antialiasing, because ids cannot be interpolated.

/** @import { Paint, Point, Pose } from "./types.js" */

export const UNPAINTED = 255;

/** @type {(ids: Uint8Array) => number} */
const getResolution = (ids) => Math.sqrt(ids.length);

/** @type {(runs: string, resolution: number) => Uint8Array} Decodes "id count id count". */
export function decodeRuns(runs, resolution) {
  const ids = new Uint8Array(resolution ** 2).fill(UNPAINTED), numbers = runs.split(" ").map(Number);
  for (let i = 0, start = 0; i + 1 < numbers.length; i += 2) ids.fill(numbers[i], start, (start += numbers[i + 1]));
  return ids;
}

/** @type {(ids: Uint8Array, pose: Pose) => Paint | null} Null if no pixel is painted. */
export function encodePaint(ids, { yaw, pitch }) {
  const numbers = [];
  for (let start = 0, end = 0; start < ids.length; start = end) {
    while (end < ids.length && ids[end] === ids[start]) end++;
    numbers.push(ids[start], end - start);
  }
  if (numbers.length === 2 && ids[0] === UNPAINTED) return null;
  return { yaw, pitch, resolution: getResolution(ids), runs: numbers.join(" ") };
}

/** @type {(paint: Paint) => number[]} The ids of the painted classes. */
export function listPaintedLabels({ runs }) {
  return [...new Set(runs.split(" ").filter((_, i) => i % 2 === 0).map(Number))].filter((id) => id !== UNPAINTED);
}

/** @type {(ids: Uint8Array, point: Point) => number | undefined} `point` is in fractions of the width. */
export function getPixelIndex(ids, { x, y }) {
  const resolution = getResolution(ids);
  if (x < 0 || y < 0 || x >= 1 || y >= 1) return undefined;
  return Math.floor(y * resolution) * resolution + Math.floor(x * resolution);
}

/** @type {(labels: Uint8Array, ids: Uint8Array) => Uint8Array} `labels` under the paint `ids`, at the paint's size. */
export function overlayPaint(labels, ids) {
  const resolution = getResolution(ids), labelResolution = getResolution(labels);
  /** @param {number} x */
  const rescale = (x) => Math.floor(((x + 0.5) * labelResolution) / resolution);
  return ids.map((id, i) => (
    id === UNPAINTED ? labels[rescale(Math.floor(i / resolution)) * labelResolution + rescale(i % resolution)] : id
  ));
}

/**
 * Paints a line with round caps. The points and `diameter` are in fractions of the width.
 * @type {(ids: Uint8Array, from: Point, to: Point, diameter: number, label: number) => void}
 */
export function drawStroke(ids, from, to, diameter, label) {
  const resolution = getResolution(ids), radius = (diameter * resolution) / 2;
  const [x0, y0, x1, y1] = [from.x, from.y, to.x, to.y].map((x) => Math.floor(x * resolution));
  const dx = x1 - x0, dy = y1 - y0, squaredLength = dx * dx + dy * dy || 1, margin = Math.floor(radius);
  const [left, top] = [Math.min(x0, x1), Math.min(y0, y1)].map((x) => Math.max(x - margin, 0));
  const [right, bottom] = [Math.max(x0, x1), Math.max(y0, y1)].map((x) => Math.min(x + margin, resolution - 1));
  for (let y = top; y <= bottom; y++) {
    for (let x = left; x <= right; x++) {
      const t = Math.min(Math.max(((x - x0) * dx + (y - y0) * dy) / squaredLength, 0), 1);
      if ((x - x0 - t * dx) ** 2 + (y - y0 - t * dy) ** 2 <= radius ** 2) ids[y * resolution + x] = label;
    }
  }
}

/**
 * Paints the connected region of `labels` that contains the pixel index `start`.
 * @type {(ids: Uint8Array, labels: Uint8Array, start: number, label: number) => void}
 */
export function floodFill(ids, labels, start, label) {
  const resolution = getResolution(ids), isVisited = new Uint8Array(ids.length), stack = [start];
  for (let i; (i = stack.pop()) !== undefined; ) {
    if (labels[i] !== labels[start] || isVisited[i]) continue;
    [ids[i], isVisited[i]] = [label, 1];
    stack.push(i - resolution, i + resolution, i % resolution ? i - 1 : -1, (i + 1) % resolution ? i + 1 : -1);
  }
}
