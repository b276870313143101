// The only ways in which the page is changed. None of them reads text as markup.

/** Long enough for a download to have begun. */
const SAVE_MS = 60_000;

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
export function byId(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`the page has no ${type.name} #${id}`);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/**
 * Leaves equal text alone, so that it stays selected and is not announced again.
 * @param {Element | string} target An element or its id.
 * @param {string} text
 */
export function setText(target, text) {
  const element = typeof target === "string" ? byId(target, Element) : target;
  if (element.textContent !== text) element.textContent = text;
}

/**
 * @param {HTMLFormElement} form
 * @param {string} text
 */
export function setFormError(form, text) {
  form.querySelectorAll(".error").forEach((line) => setText(line, text));
}

/**
 * Has the browser download a file.
 * @param {string} name
 * @param {Blob} contents
 */
export function save(name, contents) {
  const href = URL.createObjectURL(contents);
  Object.assign(make("a", ""), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), SAVE_MS);
}
