// Keeps the frames and the fit of the edits up to date with the state. Nothing waits for either.

/** @import { Frame, RenderRequest } from "./types.js" */
/** @import { SlotName } from "./selectors.js" */
import { callApi } from "./api.js";
import { decodeRuns } from "./paint.js";
import { FRAME_REQUESTS, getFitKey, getRecipe, getStep, isFrameCurrent, needsFit } from "./selectors.js";
import { addAlert, state, update } from "./state.js";
import { decodeBlob } from "./utils.js";

const MAX_CACHED_FRAME_COUNT = 24;

/** @type {Map<string, Frame>} Final frames by request, which make undo and comparison instant. */
const frameCache = new Map();
let isFetching = false;

/** @type {{key: string, controller: AbortController} | null} */
let runningFit = null;

/** @type {(request: RenderRequest) => Promise<Frame>} */
async function fetchFrame(request) {
  const result = await callApi("render", request), image = await createImageBitmap(decodeBlob(result.image));
  const labels = result.labels ? decodeRuns(result.labels, image.width) : null;
  return { image, labels, colors: result.colors ?? null, isDraft: result.is_draft };
}

/** @param {SlotName} name */
async function updateSlot(name) {
  const request = FRAME_REQUESTS[name](), key = JSON.stringify(request), { fit, fitCount, frames } = state;
  const shared = frames.view?.key === key && frames.view.fitCount === fitCount ? frames.view.frame : null;
  let frame = frameCache.get(key) ?? shared;
  try {
    frame ??= await fetchFrame(request);
    if (!request.preview && !frame.isDraft) frameCache.set(key, frame);
    if (frameCache.size > MAX_CACHED_FRAME_COUNT) frameCache.delete([...frameCache.keys()][0]);
    // A draft of edits that were fitted means that the server has restarted or evicted them.
    const recipeKey = JSON.stringify({ blend: request.blend, edits: request.edits });
    if (frame.isDraft && fit === state.fit && fit?.key === recipeKey && fit.outcomes.length) update({ fit: null });
  } catch (error) {
    addAlert(error);
  }
  update({ frames: { ...state.frames, [name]: { key, fitCount, frame } } });
}

/** @returns {SlotName | undefined} While the head or a slider is dragged, only the view is rendered. */
function findOutdatedSlot() {
  if (!isFrameCurrent("view")) return "view";
  if (state.isTurning || (state.gesture && !("paint" in state.gesture))) return undefined;
  return /** @type {const} */ (["mask", "partner"]).find((name) => !isFrameCurrent(name));
}

/** Sends one render request at a time, always for the newest state, so that requests never queue. */
export async function syncFrames() {
  if (isFetching) return;
  isFetching = true;
  for (let name; (name = findOutdatedSlot()); ) await updateSlot(name);
  isFetching = false;
}

/** Fits the current edits at full quality, and aborts a fit that is no longer current. */
export async function syncFit() {
  const key = getFitKey();
  if (runningFit?.key === key) return;
  runningFit?.controller.abort();
  runningFit = null;
  // The draft comes first, because the fit would compete with it for the CPU.
  if (!needsFit() || state.gesture || !isFrameCurrent("view")) return;
  const controller = new AbortController(), { signal } = controller;
  runningFit = { key, controller };
  update({ fitProgress: null });
  let outcomes = [];
  try {
    const options = { signal, onProgress: (/** @type {number} */ fitProgress) => update({ fitProgress }) };
    ({ outcomes } = await callApi("edit", getRecipe(getStep()), options));
  } catch (error) {
    if (!signal.aborted) addAlert(error);
  }
  if (signal.aborted) return;
  runningFit = null;
  update({ fit: { key, outcomes }, fitCount: state.fitCount + 1, fitProgress: null });
}
