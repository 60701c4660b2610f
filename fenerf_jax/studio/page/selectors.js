// Values that are derived from the state: what is shown, and the requests that render it.

/** @import { Edit, Layer, Pose, Recipe, RenderRequest, Step } from "./types.js" */
import { state } from "./state.js";

export const SEED_TRUNCATION = 0.7;

export const getCommittedStep = () => state.steps[state.stepIndex];

/** @returns {Step} The current step, with the gesture in progress. */
export const getStep = () => ({ ...getCommittedStep(), ...state.gesture });

/** @type {(step: Step) => Recipe} */
export const getRecipe = ({ blend, edits }) => ({ blend, edits });

/** @type {(step: Step) => Edit[]} */
export const getEditsWithPaint = ({ edits, paint }) => (paint ? [...edits, { kind: "paint", paint }] : edits);

/** @type {(step: Step) => boolean} */
export const isEdited = (step) => !!(step.edits.length || step.paint || step.before);

/** Truncation and mixing change the codes, which discards the photo's detail. */
export function hasDetail() {
  const { source, blend } = getStep();
  return !!source?.has_detail && blend.truncation === 1 && !blend.shape && !blend.texture;
}

/** @param {Layer} layer */
export function isLayerAvailable(layer) {
  if (layer === "photo") return hasDetail() && !!getStep().source?.photo;
  return layer !== "portrait" || hasDetail();
}

/** @returns {Layer} The selected layer, or the closest one that this face has. */
export function getLayer() {
  return isLayerAvailable(state.layer) ? state.layer : hasDetail() ? "portrait" : "image";
}

export const isPhotoShown = () => ["portrait", "photo"].includes(getLayer());

/** @returns {Pose} */
export function getPose() {
  const { yaw, pitch } = (isPhotoShown() && getStep().source) || state;
  return { yaw, pitch };
}

/** @returns {Pose} Paint is valid only at its own pose, so the mask keeps that while the face turns. */
export function getMaskPose() {
  const { yaw, pitch } = getStep().paint ?? getPose();
  return { yaw, pitch };
}

export const getPaintResolution = () => (getStep().paint ?? getStep().source ?? state.info).resolution;

/** Returns the brush's diameter as a fraction of the mask's width. */
export const getBrushFraction = () => Math.max(state.size / state.info.resolution, 1 / getPaintResolution());

/** @returns {RenderRequest} */
export function getViewRequest() {
  const step = getStep(), layer = getLayer();
  const recipe = state.isComparing
    ? { blend: step.before ?? step.blend, edits: [] }
    : { blend: step.blend, edits: getEditsWithPaint(step) };
  const photo = layer === "photo" ? step.source?.photo : null;
  return { ...recipe, ...getPose(), layer, preview: state.isTurning || !!state.gesture, photo };
}

/** @returns {RenderRequest} */
export function getMaskRequest() {
  return { ...getRecipe(getStep()), ...getMaskPose(), layer: "image", preview: false, photo: null };
}

/** @returns {RenderRequest} */
function getPartnerRequest() {
  const seed = getStep().blend.partner;
  const blend = { face: "", seed, truncation: SEED_TRUNCATION, partner: 0, shape: 0, texture: 0 };
  return { blend, edits: [], yaw: 0, pitch: 0, layer: "image", preview: false, photo: null };
}

export const FRAME_REQUESTS = { view: getViewRequest, mask: getMaskRequest, partner: getPartnerRequest };

/** @typedef {keyof typeof FRAME_REQUESTS} SlotName */

/** @type {(name: SlotName) => boolean} Whether the slot answers its present request, if only with a draft. */
export const hasRequestedFrame = (name) => state.frames[name]?.key === JSON.stringify(FRAME_REQUESTS[name]());

/** @param {SlotName} name */
export function isFrameCurrent(name) {
  const slot = state.frames[name];
  return hasRequestedFrame(name) && !(slot?.frame?.isDraft && slot.fitCount !== state.fitCount);
}

export const getFitKey = () => JSON.stringify(getRecipe(getStep()));

export const needsFit = () => getStep().edits.length > 0 && state.fit?.key !== getFitKey();

/** Returns the outcome of each edit, or none while they are being fitted. */
export const getOutcomes = () => (state.fit?.key === getFitKey() ? state.fit.outcomes : []);

export const isBusy = () => state.tasks.length > 0 || needsFit() || !isFrameCurrent("view") || !isFrameCurrent("mask");
