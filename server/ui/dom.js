// The only ways in which the page is changed. None of them reads text as markup.

import { explain } from "./format.js";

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
 * Runs one submission at a time, and shows a failure in the form, which keeps what was typed.
 * @param {HTMLFormElement} form
 * @param {() => Promise<void>} action
 */
export function onSubmit(form, action) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    setFormError(form, "");
    try {
      await action();
    } catch (error) {
      setFormError(form, explain(error));
    } finally {
      form.ariaBusy = null;
    }
  };
}
