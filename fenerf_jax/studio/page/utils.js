// Helpers that do not depend on the state.

/** @type {(x: number, low: number, high: number) => number} */
export const clamp = (x, low, high) => Math.min(Math.max(x, low), high);

/** Unlike `crypto.randomUUID`, this also works on the plain HTTP origin of `--host`. */
export const makeRandomKey = () => crypto.getRandomValues(new Uint8Array(16)).toHex();

/** @type {(base64: string) => Blob} */
export const decodeBlob = (base64) => new Blob([Uint8Array.fromBase64(base64)]);

/**
 * Returns the first element under `root` that matches `selector`, and checks its class.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 * @param {ParentNode} root
 * @returns {T}
 */
export function queryElement(selector, type, root = document) {
  const element = root.querySelector(selector);
  if (!(element instanceof type)) throw new TypeError(`${selector} is not a ${type.name}.`);
  return element;
}

/** @type {(id: string) => HTMLElement} */
export const getElement = (id) => queryElement(`#${id}`, HTMLElement);

/** @type {(id: string) => HTMLInputElement} */
export const getInput = (id) => queryElement(`#${id}`, HTMLInputElement);

/** @type {(id: string) => HTMLButtonElement} */
export const getButton = (id) => queryElement(`#${id}`, HTMLButtonElement);

/**
 * Returns [element, value] for each element of class `type` that has the attribute `data-${name}`.
 * @template {HTMLElement} T
 * @param {string} name
 * @param {new () => T} type
 * @returns {[T, string][]}
 */
export function queryByData(name, type) {
  return [...document.querySelectorAll(`[data-${name}]`)].flatMap((element) => (
    element instanceof type ? [[element, element.dataset[name] ?? ""]] : []
  ));
}

/** @type {(id: string) => DocumentFragment} */
export const cloneTemplate = (id) => document.importNode(queryElement(`#${id}`, HTMLTemplateElement).content, true);

/**
 * Sets the text only if it differs, because a live region announces every assignment.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Returns a function that calls `action` only when an argument is not identical to the last call's.
 * @template {unknown[]} Arguments
 * @param {(...values: Arguments) => void} action
 * @returns {(...values: Arguments) => void}
 */
export function skipRepeatedCalls(action) {
  /** @type {Arguments | undefined} */
  let previous;
  return (...values) => {
    if (previous?.every((value, index) => value === values[index])) return;
    previous = values;
    action(...values);
  };
}
