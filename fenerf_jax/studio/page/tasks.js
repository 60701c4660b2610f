// The queue of opens and downloads. It is part of the stored state, so a reload resumes it.

/** @import { ExportKind, ExportRequest, Source, StoredFile, Task } from "./types.js" */
/** @import { CallOptions } from "./api.js" */
import { applyPaint, selectFace } from "./actions.js";
import { callApi } from "./api.js";
import { getMaskRequest, getStep, getViewRequest } from "./selectors.js";
import { addAlert, state, update, waitUntil } from "./state.js";
import { storeFile } from "./storage.js";
import { getFileNames } from "./texts.js";
import { decodeBlob, makeRandomKey } from "./utils.js";

const DOWNLOAD_URL_LIFETIME_MS = 60e3;

/** @type {AbortController | null} */
let runningTask = null;

/** @param {Task} task */
const enqueueTask = (task) => update({ tasks: [...state.tasks, task] });

export const cancelTask = () => runningTask?.abort();

/** @param {File[]} files One face: a photo, a mask or a saved face, or a photo with either. */
export async function openFiles(files) {
  await waitUntil(() => state.steps.length);
  if (!files.length) return addAlert("That is not a file; save the image, and drop the saved file.");
  if (!state.tasks.length) update({ alerts: [] });
  try {
    enqueueTask({ kind: "open", files: await Promise.all(files.map(copyToStorage)) });
  } catch (error) {
    addAlert(error);
  }
}

/** @type {(file: File) => Promise<StoredFile>} */
async function copyToStorage(file) {
  const { name } = file, key = makeRandomKey(), limit = state.info.max_file_bytes;
  if (file.size > limit) throw new Error(`${name} is too large; expected at most ${limit / 2 ** 20} MiB.`);
  // A File is only a reference, which breaks if the file on disk changes.
  const content = await file.arrayBuffer().catch(() => Promise.reject(new Error(`${name} cannot be read.`)));
  await storeFile(key, new Blob([content]));
  return { key, name };
}

/**
 * Downloads what is shown now: the left panel for a mask, and otherwise the right one.
 * @param {ExportKind} kind
 */
export function downloadFile(kind) {
  if (kind !== "mask" && !state.isComparing) applyPaint();
  const { paint, source } = getStep();
  const shown = kind === "mask" ? { ...getMaskRequest(), paint } : { ...getViewRequest(), photo: source?.photo };
  enqueueTask({ kind: "export", request: { ...shown, preview: false, kind } });
}

/** Runs the first task of the queue, unless it is running. */
export async function syncTasks() {
  const [task] = state.tasks;
  if (runningTask || !task) return;
  const { signal } = (runningTask = new AbortController());
  /** @type {CallOptions} */
  const options = { signal, onProgress: (taskProgress) => update({ taskProgress }) };
  try {
    await (task.kind === "open" ? runOpen(task.files, options) : runExport(task.request, options));
  } catch (error) {
    if (signal.aborted) update({ message: "Cancelled." });
    else addAlert(error);
  }
  runningTask = null;
  update({ tasks: state.tasks.slice(1), taskProgress: null });
}

/** @type {(files: StoredFile[], options: CallOptions) => Promise<void>} */
async function runOpen(files, options) {
  const result = await callApi("open", { files }, options);
  await storeFile(result.key, decodeBlob(result.content));
  // A stroke in progress belongs to the previous face.
  await waitUntil(() => !state.gesture && !state.isTurning, options.signal);
  /** @type {Source} */
  const source = { ...result.source, name: getFileNames(files) };
  selectFace({ face: result.key, truncation: 1 }, source);
  update({ yaw: source.yaw, pitch: source.pitch, layer: source.has_detail ? "portrait" : state.layer });
}

/** @type {(request: ExportRequest, options: CallOptions) => Promise<void>} */
async function runExport(request, options) {
  const { name, content } = await callApi("export", request, options);
  const href = URL.createObjectURL(decodeBlob(content));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
  update({ message: `Downloaded ${name}.` });
}
