// The undo history. A gesture becomes one step when it ends, and only if it changed something.

/** @import { Step } from "./types.js" */
import { getCommittedStep, getStep, isEdited } from "./selectors.js";
import { state, update } from "./state.js";
import { clamp } from "./utils.js";

const MAX_STEP_COUNT = 100;

/**
 * Shows `changes` without recording them yet.
 * @param {Partial<Step>} changes
 */
export function updateGesture(changes) {
  update({ gesture: { ...state.gesture, ...changes }, isComparing: false });
}

/**
 * Records `changes` and the gesture in progress as one step, and drops the redo steps.
 * @param {Partial<Step>} changes
 * @param {string} mergeKey Consecutive commits with one key share a step, until `endMerging`.
 */
export function commitStep(changes = {}, mergeKey = "") {
  const step = { ...getStep(), ...changes };
  update({ gesture: null });
  if (JSON.stringify(step) === JSON.stringify(getCommittedStep())) return;
  const keptCount = state.stepIndex + (mergeKey && mergeKey === state.mergeKey ? 0 : 1);
  const steps = limitHistory([...state.steps.slice(0, keptCount), step]);
  update({ steps, stepIndex: steps.length - 1, mergeKey, isComparing: false, message: "" });
}

export const endMerging = () => update({ mergeKey: "" });

/** @param {number} offset -1 undoes, and 1 redoes. */
export function moveInHistory(offset) {
  commitStep();
  const stepIndex = clamp(state.stepIndex + offset, 0, state.steps.length - 1);
  update({ stepIndex, mergeKey: "", isComparing: false, message: "" });
}

/**
 * Drops an old step if there are too many. The last step of each opened or edited face goes last.
 * @param {Step[]} steps
 */
function limitHistory(steps) {
  if (steps.length <= MAX_STEP_COUNT) return steps;
  const index = steps.slice(0, MAX_STEP_COUNT / 2).findIndex((step, i) => {
    const next = steps[i + 1].blend;
    return (step.blend.face === next.face && step.blend.seed === next.seed) || !(step.source || isEdited(step));
  });
  return steps.toSpliced(Math.max(index, 0), 1);
}
