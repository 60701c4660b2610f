// Keyboard shortcuts.

/** @import { Layer, Tool } from "./types.js" */
import {
  applyPaint, resizeBrush, selectLayer, selectNextSeed, setPose, toggleComparison, ZOOM_STEP, zoomPanel,
} from "./actions.js";
import { PANELS } from "./canvases.js";
import { cancelActivity } from "./controls.js";
import { moveInHistory } from "./history.js";
import { getPose } from "./selectors.js";
import { update } from "./state.js";

const TURN_STEP = 0.1;

/** @type {(tool: Tool) => () => void} */
const makeToolAction = (tool) => () => update({ tool });
/** @type {(layer: Layer) => () => void} */
const makeLayerAction = (layer) => () => selectLayer(layer);
/** @type {(factor: number) => () => void} */
const makeZoomAction = (factor) => () => PANELS.forEach((panel) => zoomPanel(panel, factor));
/** @type {(right: number, up: number) => () => void} */
const makeTurnAction = (right, up) => () => {
  const { yaw, pitch } = getPose();
  setPose(yaw + TURN_STEP * right, pitch + TURN_STEP * up);
};

/** @type {Record<string, () => void>} Many layouts type these with AltGr, which Windows reports as Ctrl+Alt. */
const SYMBOL_ACTIONS = {
  "[": () => resizeBrush(-1), "]": () => resizeBrush(1),
  "+": makeZoomAction(ZOOM_STEP), "=": makeZoomAction(ZOOM_STEP), "-": makeZoomAction(1 / ZOOM_STEP),
};

/** @type {Record<string, () => void>} */
const PLAIN_ACTIONS = {
  ...SYMBOL_ACTIONS,
  b: makeToolAction("brush"), f: makeToolAction("fill"), i: makeToolAction("pick"),
  e: makeToolAction("erase"), h: makeToolAction("pan"), " ": () => update({ isSpaceDown: true }),
  1: makeLayerAction("image"), 2: makeLayerAction("labels"), 3: makeLayerAction("overlay"),
  4: makeLayerAction("depth"), 5: makeLayerAction("portrait"), 6: makeLayerAction("photo"),
  n: selectNextSeed, c: toggleComparison, 0: () => setPose(0, 0), enter: applyPaint, escape: cancelActivity,
  arrowleft: makeTurnAction(1, 0), arrowright: makeTurnAction(-1, 0),
  arrowup: makeTurnAction(0, -1), arrowdown: makeTurnAction(0, 1),
};

/** @type {(event: KeyboardEvent, key: string) => (() => void) | undefined} */
function findAction({ altKey, ctrlKey, metaKey, shiftKey }, key) {
  if (altKey) return SYMBOL_ACTIONS[key];
  if (!ctrlKey && !metaKey) return PLAIN_ACTIONS[key];
  if (key === "z" || key === "y") return () => moveInHistory(key === "y" || shiftKey ? 1 : -1);
}

/** @type {(target: EventTarget | null, key: string) => boolean} */
function isHandledByTarget(target, key) {
  if (!(target instanceof HTMLElement)) return false;
  if (target.matches("[type=range]")) return key.startsWith("arrow");
  if (target.matches("button, summary, [type=color]")) return key === "enter" || key === " ";
  return target.matches("[type=number]");
}

export function bindKeys() {
  document.onkeydown = (event) => {
    const key = event.key.toLowerCase(), action = findAction(event, key);
    if (!action || isHandledByTarget(event.target, key)) return;
    event.preventDefault();
    action();
  };
  document.onkeyup = ({ key }) => key === " " && update({ isSpaceDown: false });
  addEventListener("blur", () => update({ isSpaceDown: false }));
}
