// Builds the controls that depend on the model, and binds every control to its action.

/** @import { ExportKind, Layer, Tool } from "./types.js" */
import {
  applyPaint, removeEdit, SEED_COUNT, selectFace, selectLayer, selectNextSeed, setNamedEdit, setPose,
  toggleComparison, ZOOM_STEP, zoomPanel,
} from "./actions.js";
import { PANELS } from "./canvases.js";
import { commitStep, endMerging, moveInHistory, updateGesture } from "./history.js";
import { getStep, needsFit } from "./selectors.js";
import { state, update } from "./state.js";
import { cancelTask, downloadFile, openFiles } from "./tasks.js";
import { getClassName, getDisplayName } from "./texts.js";
import { cloneTemplate, getElement, getInput, queryByData, queryElement } from "./utils.js";

/** Cancels the running task, or else undoes the edit that is being fitted, or else dismisses the alerts. */
export function cancelActivity() {
  if (state.tasks.length) cancelTask();
  else if (needsFit()) moveInHistory(-1);
  else update({ alerts: [] });
}

/**
 * Makes one gesture of a slider or a color picker: a drag, or the key presses until it loses the focus.
 * @param {HTMLInputElement} input
 * @param {string} mergeKey
 * @param {() => void} onInput
 */
function bindGesture(input, mergeKey, onInput) {
  let isActive = false; // The blur of one slider can follow the first input of the next.
  const endGesture = () => {
    if (isActive) commitStep({}, mergeKey);
    isActive = false;
  };
  input.oninput = () => {
    isActive = true;
    onInput();
  };
  // A slider released at its initial value fires no change event.
  input.onchange = input.onpointerup = input.onpointercancel = endGesture;
  input.onpointerdown = endMerging;
  input.onblur = () => {
    endGesture();
    endMerging();
  };
}

/** @type {(picker: HTMLInputElement, name: string) => void} */
function bindColorPicker(picker, name) {
  let initialColor = "";
  picker.onclick = () => void (initialColor = picker.value);
  bindGesture(picker, `color ${name}`, () => {
    // Escape in the picker restores its initial color, and fires no change event.
    if (picker.value === initialColor) update({ gesture: null });
    else setNamedEdit({ kind: "color", name, color: picker.value });
  });
}

/** @type {(id: string, onChange: (seed: number) => void) => void} */
function bindSeedInput(id, onChange) {
  const input = getInput(id);
  input.onchange = () => {
    const seed = input.valueAsNumber;
    if (Number.isInteger(seed) && seed >= 0 && seed < SEED_COUNT) onChange(seed);
    else update({ message: `The seed was not changed; expected an integer from 0 to ${SEED_COUNT - 1}.` });
  };
  // While it has the focus, the field takes the shortcut keys as text.
  input.onkeydown = ({ key }) => void (["Enter", "Escape"].includes(key) && setTimeout(() => input.blur()));
  input.onblur = endMerging;
}

function buildPalette() {
  state.info.classes.forEach(([name, rgb], label) => {
    const row = cloneTemplate("class-template"), className = getClassName(label);
    const button = queryElement("button", HTMLButtonElement, row);
    const picker = queryElement("input", HTMLInputElement, row);
    queryElement("i", HTMLElement, row).style.background = `rgb(${rgb})`;
    button.dataset.label = `${label}`;
    button.append(className);
    if (/^(left|right) /.test(className)) button.title = "The subject's own side, so the opposite side of the image";
    button.onclick = () => update({ label, tool: state.tool === "fill" ? "fill" : "brush" });
    picker.dataset.color = name;
    picker.title = picker.ariaLabel = `Color of the ${className}`;
    bindColorPicker(picker, name);
    if (!label) picker.remove(); // The background is not part of the face.
    getElement("palette").append(row);
  });
}

function buildChangeSliders() {
  for (const name of state.info.changes) {
    const row = cloneTemplate("change-template"), slider = queryElement("input", HTMLInputElement, row);
    queryElement("span", HTMLElement, row).textContent = slider.ariaLabel = getDisplayName(name);
    slider.dataset.change = name;
    bindGesture(slider, `change ${name}`, () => setNamedEdit({ kind: "change", name, strength: slider.valueAsNumber }));
    getElement("changes").append(row);
  }
}

function buildZoomButtons() {
  for (const panel of PANELS) {
    const group = cloneTemplate("zoom-template");
    for (const button of group.querySelectorAll("button")) {
      button.onclick = () => zoomPanel(panel, ZOOM_STEP ** Number(button.dataset.zoom));
    }
    getElement(`${panel}-actions`).append(group);
  }
}

function bindButtons() {
  const clickHandlers = {
    undo: () => moveInHistory(-1),
    redo: () => moveInHistory(1),
    open: () => getInput("files").click(),
    next: selectNextSeed,
    apply: applyPaint,
    clear: () => commitStep({ paint: null }),
    compare: toggleComparison,
    front: () => setPose(0, 0),
    cancel: cancelActivity,
    dismiss: () => update({ alerts: [] }),
  };
  for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = handler;
  for (const [button, tool] of queryByData("tool", HTMLButtonElement)) {
    button.onclick = () => update({ tool: /** @type {Tool} */ (tool) });
  }
  for (const [button, layer] of queryByData("layer", HTMLButtonElement)) {
    button.onclick = () => selectLayer(/** @type {Layer} */ (layer));
  }
  for (const [button, kind] of queryByData("download", HTMLButtonElement)) {
    button.onclick = () => downloadFile(/** @type {ExportKind} */ (kind));
  }
  getElement("edits").onclick = ({ target }) => target instanceof HTMLButtonElement && removeEdit(Number(target.value));
  // A clicked button would keep the focus, and take the Enter that is meant for the paint.
  document.onclick = ({ detail, target }) => {
    const clicked = target instanceof Element ? target.closest("button, summary") : null;
    if (detail && clicked instanceof HTMLElement) clicked.blur();
  };
}

export function bindControls() {
  buildPalette();
  buildChangeSliders();
  buildZoomButtons();
  bindButtons();
  for (const [slider, name] of queryByData("blend", HTMLInputElement)) {
    bindGesture(slider, name, () => updateGesture({ blend: { ...getStep().blend, [name]: slider.valueAsNumber } }));
  }
  getInput("size").oninput = () => update({ size: getInput("size").valueAsNumber });
  bindSeedInput("seed", (seed) => selectFace({ seed }, null, "seed"));
  bindSeedInput("partner", (partner) => commitStep({ blend: { ...getStep().blend, partner } }, "partner"));
}

/** Works before the page has connected: `openFiles` waits. */
export function bindFileInput() {
  const input = getInput("files");
  input.onchange = () => {
    if (input.files?.length) openFiles([...input.files]);
    input.value = "";
  };
  document.ondragover = document.ondragleave = document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.toggle("dropping", event.type === "dragover");
    if (event.type === "drop") openFiles([...(event.dataTransfer?.files ?? [])]);
  };
}
