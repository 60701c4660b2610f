// The types that the modules share. Names in snake_case are the server's: see requests.py.

/**
 * @typedef {object} ModelInfo
 * @property {string} id
 * @property {string} name
 * @property {number} resolution The mask size of a face without photo detail.
 * @property {[name: string, rgb: [number, number, number]][]} classes
 * @property {string[]} changes
 * @property {[yaw: number, pitch: number]} pose_limits
 * @property {number} max_file_bytes
 * @property {boolean} is_compiling
 */

/** @typedef {{x: number, y: number}} Point */
/** @typedef {{yaw: number, pitch: number}} Pose */
/** @typedef {{key: string, name: string}} StoredFile */
/** @typedef {"portrait" | "photo" | "image" | "labels" | "overlay" | "depth"} Layer */
/** @typedef {"brush" | "fill" | "pick" | "erase" | "pan"} Tool */
/** @typedef {"photo" | "image" | "mask" | "face" | "video" | "mesh"} ExportKind */
/** @typedef {"mask" | "view"} Panel */

/**
 * A base face, which is a stored file or else a seed, and the sliders that modify it.
 * @typedef {{face: string, seed: number, truncation: number, partner: number, shape: number, texture: number}} Blend
 */

/** @typedef {Pose & {resolution: number, runs: string}} Paint Run-length encoded class ids. */

/**
 * @typedef {{kind: "change", name: string, strength: number} | {kind: "color", name: string, color: string}} NamedEdit
 * @typedef {NamedEdit | {kind: "paint", paint: Paint}} Edit
 * @typedef {{changed: boolean, failed: string[], unreached: string[], error: string}} EditOutcome
 * @typedef {{blend: Blend, edits: Edit[]}} Recipe All that the server needs to compute a face.
 */

/**
 * An opened face. The pose is its photo's.
 * @typedef {Pose & {name: string, resolution: number, has_detail: boolean, face_count: number,
 *   photo: StoredFile | null}} Source
 */

/**
 * An immutable entry of the undo history.
 * @typedef {object} Step
 * @property {Blend} blend
 * @property {Source | null} source Null for a seed.
 * @property {Edit[]} edits
 * @property {Paint | null} paint The paint that is not applied yet.
 * @property {Blend | null} before The unedited face, in steps that version 1 stored.
 */

/**
 * @typedef {Recipe & Pose & {layer: Layer, preview: boolean, photo?: StoredFile | null}} RenderRequest
 * @typedef {RenderRequest & {kind: ExportKind, paint?: Paint | null}} ExportRequest
 * @typedef {{kind: "open", files: StoredFile[]} | {kind: "export", request: ExportRequest}} Task
 */

/**
 * @typedef {object} Frame
 * @property {ImageBitmap} image
 * @property {Uint8Array | null} labels The class ids of the "image" layer, unless it is a preview.
 * @property {(string | null)[] | null} colors Each visible class's mean color.
 * @property {boolean} isDraft
 */

/**
 * The answer to a render request.
 * @typedef {object} FrameSlot
 * @property {string} key The request, as JSON.
 * @property {number} fitCount The value of `state.fitCount` when it was sent.
 * @property {Frame | null} frame Null if the request failed.
 */

/** @typedef {Point & {scale: number}} Zoom The offset is a fraction of the viewport. */

/**
 * The part of the state that survives a reload.
 * @typedef {object} StoredState
 * @property {Step[]} steps
 * @property {number} stepIndex
 * @property {Task[]} tasks The queue of opens and downloads. The first one is running.
 * @property {number} yaw
 * @property {number} pitch
 * @property {Layer} layer
 * @property {Tool} tool
 * @property {number} label The class that the brush paints.
 * @property {number} size The brush's diameter, in pixels at `info.resolution`.
 */

/**
 * @typedef {object} TransientState
 * @property {ModelInfo} info
 * @property {Partial<Step> | null} gesture The changes of the stroke or slider drag in progress.
 * @property {string} mergeKey The control whose next change replaces the current step.
 * @property {boolean} isTurning
 * @property {boolean} isComparing
 * @property {boolean} isSpaceDown
 * @property {Record<Panel | "partner", FrameSlot | null>} frames
 * @property {Record<Panel, Zoom>} zooms
 * @property {Point | null} pointer Over the mask, in client coordinates.
 * @property {{key: string, outcomes: EditOutcome[]} | null} fit The last finished fit.
 * @property {number} fitCount
 * @property {number | null} fitProgress
 * @property {number | null} taskProgress
 * @property {string} message About the current step.
 * @property {string[]} alerts They stay until they are dismissed.
 * @property {string} connectionError
 */

/** @typedef {StoredState & TransientState} State */

export {};
