// The state changes behind the buttons and keys.

/** @import { Blend, Layer, NamedEdit, Panel, Point, Source } from "./types.js" */
import { commitStep, updateGesture } from "./history.js";
import {
  getCommittedStep, getEditsWithPaint, getPose, getStep, isEdited, isLayerAvailable, isPhotoShown, SEED_TRUNCATION,
} from "./selectors.js";
import { NO_ZOOM, state, update } from "./state.js";
import { clamp } from "./utils.js";

export const SEED_COUNT = 2 ** 32;
export const ZOOM_STEP = 1.5;
const MAX_ZOOM = 16;
const MIN_BRUSH_SIZE = 0.25, MAX_BRUSH_SIZE = 24;

/**
 * Replaces the face with an unedited one.
 * @param {Partial<Blend>} base
 * @param {Source | null} source
 * @param {string} [mergeKey]
 */
export function selectFace(base, source, mergeKey) {
  const { seed = 0, partner = 1 } = getCommittedStep()?.blend ?? {};
  const blend = { face: "", seed, truncation: SEED_TRUNCATION, partner, shape: 0, texture: 0, ...base };
  commitStep({ blend, source, edits: [], paint: null, before: null }, mergeKey);
  if (source) update({ zooms: { view: NO_ZOOM, mask: NO_ZOOM } });
}

export const selectNextSeed = () => selectFace({ seed: (getStep().blend.seed + 1) % SEED_COUNT }, null);

/**
 * Sets a named change or a class's color as part of a gesture. Each has one entry in the list.
 * @param {NamedEdit} edit
 */
export function setNamedEdit(edit) {
  const { edits } = getCommittedStep();
  const index = edits.findIndex((x) => x.kind === edit.kind && x.name === edit.name);
  const entries = edit.kind === "change" && !edit.strength ? [] : [edit];
  updateGesture({ edits: index < 0 ? [...edits, ...entries] : edits.toSpliced(index, 1, ...entries) });
}

/** @param {number} index */
export const removeEdit = (index) => commitStep({ edits: getStep().edits.toSpliced(index, 1) });

export const applyPaint = () => commitStep({ edits: getEditsWithPaint(getStep()), paint: null });

export const toggleComparison = () => update({ isComparing: !state.isComparing && isEdited(getStep()) });

/** @param {Layer} layer */
export function selectLayer(layer) {
  if (isLayerAvailable(layer)) update({ ...getPose(), layer });
  else update({ message: `This face has no ${layer}; open a photo first.` });
}

/**
 * Turns the head. A photo cannot turn, so this also switches to the head.
 * @param {number} yaw
 * @param {number} pitch
 */
export function setPose(yaw, pitch) {
  const [maxYaw, maxPitch] = state.info.pose_limits, layer = isPhotoShown() ? "image" : state.layer;
  update({ yaw: clamp(yaw, -maxYaw, maxYaw), pitch: clamp(pitch, -maxPitch, maxPitch), layer });
}

/** @param {1 | -1} direction */
export function resizeBrush(direction) {
  const step = state.size + direction / 8 < 2 ? MIN_BRUSH_SIZE : 1;
  update({ size: clamp(state.size + direction * step, MIN_BRUSH_SIZE, MAX_BRUSH_SIZE) });
}

/**
 * Scales a panel by `factor`, and moves its content at `from` to `to`. Both are viewport fractions.
 * @param {Panel} panel
 * @param {number} factor
 * @param {Point} from
 * @param {Point} to
 */
export function zoomPanel(panel, factor, from = { x: 0.5, y: 0.5 }, to = from) {
  const zoom = state.zooms[panel], scale = clamp(zoom.scale * factor, 1, MAX_ZOOM);
  /** @param {"x" | "y"} axis */
  const getOffset = (axis) => clamp(to[axis] - ((from[axis] - zoom[axis]) * scale) / zoom.scale, 1 - scale, 0);
  update({ zooms: { ...state.zooms, [panel]: { scale, x: getOffset("x"), y: getOffset("y") } } });
}
