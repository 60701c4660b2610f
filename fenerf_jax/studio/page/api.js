// The client of the server's API. A request outlives an outage: it is sent again after reconnecting.

/** @import { ModelInfo } from "./types.js" */
import { addAlert, state, update, waitUntil } from "./state.js";
import { readFile, saveState } from "./storage.js";

/** @typedef {{onProgress?: (fraction: number) => void, signal?: AbortSignal}} CallOptions */

const POLL_INTERVAL_MS = 1000, POLL_TIMEOUT_MS = 20e3;
const OUTAGE_MESSAGE = "No response from the studio. Your work is kept, and continues when it runs again.";

class ConnectionError extends Error {}

/** Moves the token from the URL's fragment to the session, so that it stays out of the history. */
function readToken() {
  if (!location.hash) return;
  sessionStorage.token = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
}

/** @param {ReadableStream<BufferSource>} body */
async function* readJsonLines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop() ?? "";
    for (const line of lines) yield JSON.parse(line);
  }
  if (partialLine) yield JSON.parse(partialLine);
}

/**
 * Returns the last JSON line of the response. Throws ConnectionError if a retry may succeed.
 * @param {string} route
 * @param {BodyInit} body
 * @param {CallOptions} options
 * @returns {Promise<any>}
 */
async function post(route, body, { onProgress, signal }) {
  const headers = new Headers(sessionStorage.token ? { authorization: `Bearer ${sessionStorage.token}` } : {});
  let response, result;
  try {
    response = await fetch(`api/${route}`, { method: "POST", body, headers, signal });
    for await (const event of response.body ? readJsonLines(response.body) : []) {
      if (event.done || event.error) result = event;
      else if ("progress" in event) onProgress?.(event.progress);
    }
  } catch {
    throw new ConnectionError(OUTAGE_MESSAGE);
  }
  if (!result) throw new ConnectionError(OUTAGE_MESSAGE);
  if (result.reconnect || response.status === 401) throw new ConnectionError(result.error);
  return result;
}

/**
 * Returns the result of a job. Uploads the files that the server lacks, and waits out outages.
 * @param {"render" | "edit" | "open" | "export"} route
 * @param {object} request
 * @param {CallOptions} options
 * @returns {Promise<any>}
 */
export async function callApi(route, request, options = {}) {
  const body = JSON.stringify({ ...request, model: state.info.id }), uploadedKeys = new Set();
  while (true) {
    await waitUntil(() => !state.connectionError, options.signal);
    try {
      let result = await post(route, body, options);
      const key = result.missing_file, needsUpload = key && !uploadedKeys.has(key);
      if (needsUpload) result = await post(`files/${key}`, await readFile(key), options);
      if (result.error) throw new Error(result.error);
      if (!needsUpload) return result;
      uploadedKeys.add(key);
    } catch (error) {
      options.signal?.throwIfAborted();
      if (!(error instanceof ConnectionError)) throw error;
      uploadedKeys.clear();
      update({ connectionError: error.message });
    }
  }
}

/** Updates the connection's state. Another model has its own stored work, which a reload restores. */
async function pollServer() {
  try {
    /** @type {ModelInfo & {error?: string}} */
    const info = await post("info", "", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
    if (info.error) throw new ConnectionError(info.error);
    if (state.info.id && info.id !== state.info.id) {
      await saveState();
      return location.reload();
    }
    const hasChanged = JSON.stringify(info) !== JSON.stringify(state.info);
    if (hasChanged || state.connectionError) update({ info, connectionError: "" });
  } catch (error) {
    if (!(error instanceof ConnectionError)) throw error;
    update({ connectionError: error.message });
  }
  setTimeout(pollServer, POLL_INTERVAL_MS);
}

/** Resolves once `state.info` is known, and keeps polling the server. */
export async function connectToServer() {
  readToken();
  addEventListener("hashchange", readToken); // A restarted server prints a URL with a new token.
  pollServer();
  await waitUntil(() => state.info.id);
  const { modelId, modelName } = sessionStorage, { id, name } = state.info;
  if (modelId && modelId !== id) {
    addAlert(`The studio now runs another model or resolution (${name}). Your work on the previous one `
      + `(${modelName}) is kept, with any files that were waiting, and returns when that runs again.`);
  }
  Object.assign(sessionStorage, { modelId: id, modelName: name });
}
