// All of the page's state. `update` is the only writer, and every other module reacts to it.

/** @import { ModelInfo, State, StoredState } from "./types.js" */

export const NO_ZOOM = { scale: 1, x: 0, y: 0 };

/** @type {StoredState} Browsers store these keys, so renaming one loses saved work. */
export const STORED_DEFAULTS = {
  steps: [], stepIndex: -1, tasks: [], yaw: 0, pitch: 0, layer: "image", tool: "brush", label: 13, size: 5,
};

/** @type {ModelInfo} */
const NO_MODEL = {
  id: "", name: "", resolution: 0, classes: [], changes: [], pose_limits: [0, 0], max_file_bytes: 0,
  is_compiling: false,
};

/** @type {Readonly<State>} */
export const state = {
  ...STORED_DEFAULTS,
  info: NO_MODEL,
  gesture: null,
  mergeKey: "",
  isTurning: false,
  isComparing: false,
  isSpaceDown: false,
  frames: { view: null, mask: null, partner: null },
  zooms: { view: NO_ZOOM, mask: NO_ZOOM },
  pointer: null,
  fit: null,
  fitCount: 0,
  fitProgress: null,
  taskProgress: null,
  message: "",
  alerts: [],
  connectionError: "",
};

/** @type {Set<() => void>} */
const listeners = new Set();
let isNotificationPending = false;

/**
 * Changes the state. Listeners run once, after the current event handler.
 * @param {Partial<State>} changes
 */
export function update(changes) {
  Object.assign(state, changes);
  if (isNotificationPending) return;
  isNotificationPending = true;
  queueMicrotask(() => {
    isNotificationPending = false;
    for (const listener of listeners) listener();
  });
}

/** @param {() => void} listener */
export function subscribe(listener) {
  listeners.add(listener);
}

/**
 * Resolves once `condition` holds for the state, and rejects if `signal` aborts.
 * @param {() => unknown} condition
 * @param {AbortSignal} [signal]
 */
export async function waitUntil(condition, signal) {
  while (!condition()) {
    signal?.throwIfAborted();
    const { promise, resolve } = /** @type {PromiseWithResolvers<void>} */ (Promise.withResolvers());
    const wake = () => resolve();
    listeners.add(wake);
    signal?.addEventListener("abort", wake);
    await promise;
    listeners.delete(wake);
    signal?.removeEventListener("abort", wake);
  }
}

/** @param {unknown} error An exception or a text. */
export function addAlert(error) {
  const text = error instanceof Error ? error.message : String(error);
  if (!state.alerts.includes(text)) update({ alerts: [...state.alerts, text] });
}
