// Displays the state in the controls, the edit list and the status line.

/** @import { Edit, Layer } from "./types.js" */
import { getLayer, getOutcomes, getStep, isBusy, isEdited, isLayerAvailable, needsFit } from "./selectors.js";
import { state } from "./state.js";
import { describeActivity, describeEdit, describeOutcome, describeSource, formatStrength } from "./texts.js";
import {
  cloneTemplate, getButton, getElement, getInput, queryByData, queryElement, setText, skipRepeatedCalls,
} from "./utils.js";

const ABSENT_CLASS_COLOR = "#262a31";

/** @type {(input: HTMLInputElement, value: string | number) => void} Assigning an equal value can disturb a drag. */
function setValue(input, value) {
  if (input.value !== `${value}`) input.value = `${value}`;
}

/** @type {(slider: HTMLInputElement, value: number, text: string) => void} */
function renderSlider(slider, value, text) {
  setValue(slider, value);
  setText(queryElement("output", HTMLOutputElement, slider.parentElement ?? document), text);
}

// Rebuilt only for other edits, because replacing a button in the middle of a click would drop the click.
const renderEditList = skipRepeatedCalls((/** @type {Edit[]} */ edits) => {
  getElement("edits").replaceChildren(...edits.map((edit, index) => {
    const row = cloneTemplate("edit-template"), button = queryElement("button", HTMLButtonElement, row);
    const description = describeEdit(edit);
    queryElement("span", HTMLElement, row).textContent = description;
    button.value = `${index}`;
    button.title = button.ariaLabel = `Remove ${description}`;
    return row;
  }));
});

function renderInputs() {
  const { blend, edits, source } = getStep();
  for (const [slider, name] of queryByData("blend", HTMLInputElement)) {
    const value = blend[/** @type {"truncation" | "shape" | "texture"} */ (name)];
    renderSlider(slider, value, value.toFixed(2));
  }
  for (const [slider, name] of queryByData("change", HTMLInputElement)) {
    const strength = edits.filter((x) => x.kind === "change").find((x) => x.name === name)?.strength ?? 0;
    renderSlider(slider, strength, formatStrength(strength));
  }
  const meanColors = state.frames.mask?.frame?.colors;
  for (const [picker, name] of queryByData("color", HTMLInputElement)) {
    const color = edits.filter((x) => x.kind === "color").find((x) => x.name === name)?.color;
    const label = state.info.classes.findIndex(([className]) => className === name);
    if (color || meanColors) setValue(picker, color ?? meanColors?.[label] ?? ABSENT_CLASS_COLOR);
  }
  for (const [id, value] of Object.entries({ seed: source ? "" : blend.seed, partner: blend.partner })) {
    if (document.activeElement !== getInput(id)) setValue(getInput(id), value);
  }
  setValue(getInput("size"), state.size);
}

function renderButtons() {
  const step = getStep();
  for (const [name, selected] of Object.entries({ tool: state.tool, layer: getLayer(), label: `${state.label}` })) {
    for (const [button, value] of queryByData(name, HTMLButtonElement)) button.ariaPressed = `${value === selected}`;
  }
  for (const [button, layer] of queryByData("layer", HTMLButtonElement)) {
    button.disabled = !isLayerAvailable(/** @type {Layer} */ (layer));
  }
  queryElement("[data-download=photo]", HTMLButtonElement).disabled = !isLayerAvailable("photo");
  getButton("apply").disabled = getButton("clear").disabled = !step.paint;
  getButton("undo").disabled = state.stepIndex === 0;
  getButton("redo").disabled = state.stepIndex === state.steps.length - 1;
  getButton("compare").disabled = !isEdited(step);
  getButton("compare").ariaPressed = `${state.isComparing}`;
}

export function renderControls() {
  const outcomes = getOutcomes();
  renderInputs();
  renderButtons();
  renderEditList(getStep().edits);
  getElement("edits").querySelectorAll("small").forEach((note, index) => {
    setText(note, outcomes[index] ? describeOutcome(outcomes[index]) : "");
  });
  setText(getElement("origin"), describeSource());
  setText(getElement("badge"), state.isComparing ? "Before" : state.frames.view?.frame?.isDraft ? "Preview" : "");
}

/** Also works before the first step exists. */
export function renderStatus() {
  const hasStep = state.steps.length > 0, progressBar = queryElement("#progress", HTMLProgressElement);
  const progress = state.tasks.length ? state.taskProgress : state.fitProgress;
  setText(getElement("model"), state.info.name);
  setText(getElement("status"), hasStep ? describeActivity() : state.connectionError || "Starting…");
  setText(getElement("alert-text"), state.alerts.join("\n"));
  getElement("status").classList.toggle("error", !!state.connectionError);
  getElement("alert").hidden = !state.alerts.length;
  getElement("compiling").hidden = !state.info.is_compiling || !!state.connectionError;
  progressBar.hidden = getButton("cancel").hidden = !hasStep || !(state.tasks.length || (needsFit() && !state.gesture));
  if (progress === null) progressBar.removeAttribute("value");
  else progressBar.value = progress;
  document.body.ariaBusy = `${!hasStep || isBusy()}`;
}
