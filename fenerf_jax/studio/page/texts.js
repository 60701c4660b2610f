// The texts that describe classes, edits and the page's activity.

/** @import { Edit, EditOutcome, StoredFile } from "./types.js" */
import { listPaintedLabels } from "./paint.js";
import { getOutcomes, getStep, hasDetail, needsFit } from "./selectors.js";
import { state } from "./state.js";

/** @type {Record<string, string>} */
const DISPLAY_NAMES = {
  eye_g: "glasses", l_eye: "left eye", r_eye: "right eye", l_brow: "left brow", r_brow: "right brow",
  l_ear: "left ear", r_ear: "right ear", u_lip: "upper lip", l_lip: "lower lip", ear_r: "earring",
  neck_l: "necklace", cloth: "clothes",
};

/** @type {(name: string) => string} The display name of a class or a named change. */
export const getDisplayName = (name) => DISPLAY_NAMES[name] ?? name.replaceAll("_", " ");

/** @type {(label: number) => string} */
export const getClassName = (label) => getDisplayName(state.info.classes[label][0]);

/** @type {(files: StoredFile[]) => string} */
export const getFileNames = (files) => files.map(({ name }) => name).join(" and ");

/** @type {(strength: number) => string} */
export const formatStrength = (strength) => `${strength > 0 ? "+" : ""}${strength.toFixed(2)}`;

/** @param {Edit} edit */
export function describeEdit(edit) {
  if (edit.kind === "paint") return `paint: ${listPaintedLabels(edit.paint).map(getClassName).join(", ")}`;
  return `${getDisplayName(edit.name)} ${edit.kind === "color" ? edit.color : formatStrength(edit.strength)}`;
}

/** @param {EditOutcome} outcome */
export function describeOutcome({ changed, failed, unreached, error }) {
  const [failedNames, unreachedNames] = [failed, unreached].map((names) => names.map(getDisplayName).join(", "));
  return [
    error,
    failedNames && `The model could not apply: ${failedNames}.`,
    unreachedNames && `Partly applied: ${unreachedNames}.`,
  ].filter(Boolean).join(" ") || (changed ? "" : "This edit has no effect.");
}

export function describeSource() {
  const { source } = getStep();
  if (!source) return "Or drop one on the page.";
  const faceNote = source.face_count > 1 ? ` has ${source.face_count} faces; the largest is used.` : "";
  const mixNote = source.has_detail && !hasDetail() ? " (mixed or truncated, so without the photo's detail)" : "";
  return source.name + faceNote + mixNote;
}

export function describeActivity() {
  const [task, ...waiting] = state.tasks;
  if (state.connectionError) return state.connectionError + (task ? ` Waiting: ${state.tasks.length}.` : "");
  if (task) {
    const title = task.kind === "open" ? `Opening ${getFileNames(task.files)}` : `Exporting ${task.request.kind}`;
    return `${title}…${waiting.length ? ` ${waiting.length} more waiting.` : ""}`;
  }
  if (needsFit() && !state.gesture) return "Finishing the edit…";
  const hint = getStep().paint
    ? "Apply the paint to keep it as an edit."
    : "Move a slider, choose a color, or paint the mask.";
  return state.message || getOutcomes().map(describeOutcome).findLast(Boolean) || hint;
}
