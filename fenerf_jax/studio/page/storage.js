// Persistence in IndexedDB: a snapshot of each tab's state, and the files that snapshots reference.

/** @import { Blend, Pose, Step, StoredState } from "./types.js" */
import { encodePaint } from "./paint.js";
import { addAlert, state, STORED_DEFAULTS, update } from "./state.js";
import { decodeBlob, makeRandomKey } from "./utils.js";

/**
 * @typedef {{blend: Blend, origin: string, before: Blend | null, paint: (Pose & {ids: Uint8Array}) | null}} StepV1
 * @typedef {Omit<StoredState, "steps" | "stepIndex" | "tasks"> & {steps: StepV1[], at: number,
 *   faces: Record<string, string>}} StateV1
 * @typedef {{key: string, time: number} & ({version: 2, work: StoredState}
 *   | {version?: undefined, work: StateV1})} Snapshot
 * @typedef {{key: string, time: number, blob: Blob}} FileRecord
 */

const MAX_SNAPSHOT_COUNT = 20;
const MIN_FILE_LIFETIME_MS = 3600e3; // Another tab may have stored a file, but not yet its snapshot.
const STORED_KEYS = /** @type {(keyof StoredState)[]} */ (Object.keys(STORED_DEFAULTS));

// Each page load saves under a new key, so that a duplicated tab never overwrites the original.
const snapshotKey = makeRandomKey();

/** @type {Map<string, Blob>} This tab's files, which stay usable if the database rejects or evicts them. */
const blobs = new Map();

/** @type {(() => IDBObjectStore) | undefined} */
let getSnapshotStore;
/** @type {(() => IDBObjectStore) | undefined} */
let getFileStore;
/** @type {Partial<StoredState>} */
let lastSaved = {};

/** @type {<T>(request: IDBRequest<T>) => Promise<T>} */
const toPromise = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

/** @param {unknown} error */
function reportStorageError(error) {
  addAlert(`The browser cannot store your work (${error}); download what you want to keep.`);
}

/** @type {(databaseName: string, storeName: string) => Promise<() => IDBObjectStore>} */
async function openStore(databaseName, storeName) {
  const request = indexedDB.open(databaseName, 1);
  request.onupgradeneeded = () => request.result.createObjectStore(storeName, { keyPath: "key" });
  const database = await toPromise(request);
  return () => database.transaction(storeName, "readwrite").objectStore(storeName);
}

/** @type {(getStore: (() => IDBObjectStore) | undefined, record: Snapshot | FileRecord) => Promise<void>} */
async function putRecord(getStore, record) {
  if (!getStore) return;
  try {
    const store = getStore(), { transaction } = store;
    store.put(record);
    transaction.commit();
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    reportStorageError(error);
  }
}

/** @type {(key: string, blob: Blob) => Promise<void>} */
export function storeFile(key, blob) {
  blobs.set(key, blob);
  return putRecord(getFileStore, { key, blob, time: Date.now() });
}

/** @type {(key: string) => Promise<Blob>} */
export async function readFile(key) {
  const blob = blobs.get(key) ?? (getFileStore && (await toPromise(getFileStore().get(key)))?.blob);
  if (!blob) throw new Error("The browser no longer stores this face or its photo; open it again.");
  return blob;
}

/** Writes this tab's snapshot if the stored part of the state has changed. */
export async function saveState() {
  if (STORED_KEYS.every((key) => state[key] === lastSaved[key])) return;
  const work = /** @type {StoredState} */ (Object.fromEntries(STORED_KEYS.map((key) => [key, state[key]])));
  lastSaved = work;
  await putRecord(getSnapshotStore, { key: snapshotKey, time: Date.now(), version: 2, work });
}

/** Restores this tab's snapshot for the current model, or else the newest one. */
export async function restoreState() {
  try {
    const name = `fenerf-${state.info.id}`;
    getSnapshotStore = await openStore(name, "copies");
    getFileStore = await openStore(`${name}-files`, "files");
    /** @type {Snapshot[]} */
    const snapshots = (await toPromise(getSnapshotStore().getAll())).sort((a, b) => b.time - a.time);
    const own = snapshots.find(({ key }) => key === (sessionStorage[name] ?? sessionStorage.copy));
    const snapshot = own ?? snapshots[0];
    if (snapshot) {
      const work = snapshot.version ? snapshot.work : await migrateState(snapshot.work);
      update({ ...work, tasks: work.tasks.filter((task) => own || task.kind === "open") });
      await saveState();
    }
    sessionStorage[name] = snapshotKey;
    // Superseded snapshots are evicted first. A tab that is still open rewrites its own.
    if (own) await putRecord(getSnapshotStore, { ...own, time: 0 });
    for (const { key } of snapshots.splice(MAX_SNAPSHOT_COUNT)) getSnapshotStore().delete(key);
    await deleteUnreferencedFiles(getFileStore, snapshots);
  } catch (error) {
    reportStorageError(error);
  }
}

/** @type {(getStore: () => IDBObjectStore, snapshots: Snapshot[]) => Promise<void>} */
async function deleteUnreferencedFiles(getStore, snapshots) {
  const referenced = new Set([state, ...snapshots.flatMap((x) => (x.version ? [x.work] : []))].flatMap(listFileKeys));
  /** @type {FileRecord[]} */
  const records = await toPromise(getStore().getAll());
  for (const { key, time } of records) {
    if (!referenced.has(key) && time < Date.now() - MIN_FILE_LIFETIME_MS) getStore().delete(key);
  }
}

/** @param {StoredState} work */
function listFileKeys({ steps, tasks }) {
  return [
    ...steps.flatMap((step) => [step.blend.face, step.before?.face, step.source?.photo?.key]),
    ...tasks.flatMap((task) => (
      task.kind === "open" ? task.files.map(({ key }) => key) : [task.request.blend.face, task.request.photo?.key]
    )),
  ];
}

/**
 * Converts a snapshot of version 1, which held a face file for each edit.
 * @param {StateV1} work
 * @returns {Promise<StoredState>}
 */
async function migrateState({ steps, at, faces, ...settings }) {
  await Promise.all(Object.entries(faces).map(([key, content]) => storeFile(key, decodeBlob(content))));
  const source = { resolution: state.info.resolution, has_detail: false, face_count: 1, photo: null, yaw: 0, pitch: 0 };
  /** @type {(step: StepV1) => Step} */
  const migrateStep = ({ blend, origin, before, paint }) => ({
    blend,
    source: blend.face ? { ...source, name: origin } : null,
    edits: [],
    paint: paint && encodePaint(paint.ids, paint),
    before,
  });
  return { ...settings, steps: steps.map(migrateStep), stepIndex: at, tasks: [] };
}
