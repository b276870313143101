// Ties the list, the open stream and the dialogs to the address and the keyboard.

import * as compose from "./compose.js";
import { askToCreate, offerToken } from "./dialogs.js";
import { byId } from "./dom.js";
import * as list from "./list.js";
import { StreamView } from "./stream.js";
import { SUBSCRIPTIONS_LINK, SubscriptionsView } from "./subscriptions.js";

/** @type {StreamView | SubscriptionsView | undefined} */
let view;

/** @param {string} text */
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    // Typed by hand, with a % that is no escape.
    return text;
  }
}

/** What is open is in the fragment, so that it can be linked to. */
function open() {
  const { hash } = location;
  const isSubscriptions = hash.startsWith(SUBSCRIPTIONS_LINK);
  const path = isSubscriptions ? "" : decoded(hash.replace(/^#\/?/, ""));
  view?.leave();
  if (isSubscriptions) view = new SubscriptionsView(decoded(hash.slice(SUBSCRIPTIONS_LINK.length + 1)));
  else view = path ? new StreamView(path, list.refresh) : undefined;
  const section = isSubscriptions ? "subscriptions" : path ? "stream" : "welcome";
  for (const id of ["welcome", "stream", "subscriptions"]) byId(id, HTMLElement).hidden = id !== section;
  document.body.className = `in-${section}`;
  document.title = `${isSubscriptions ? "Subscriptions · " : path && `${path} · `}Tailwater`;
  list.select(path);
}

function focusView() {
  const heading = document.querySelector("main > section:not([hidden]) h1");
  if (view && heading instanceof HTMLElement) heading.focus();
  else list.focus();
}

/** Moves the focus to what has opened, unless the user is working through a list that is still in view. */
function openAndFocus() {
  const focused = document.activeElement;
  open();
  if (focused instanceof HTMLElement && focused.closest("#streams") && focused.checkVisibility()) return focused.focus();
  focusView();
  document.querySelector("main")?.scrollTo(0, 0);
}

/**
 * Opens it afresh if it is open already, since it may have been replaced.
 * @param {string} link
 */
function go(link) {
  if (link === location.hash) openAndFocus();
  else location.hash = link;
}

function create() {
  askToCreate((path) => {
    go(list.linkTo(path));
    list.refresh();
  });
}

/** @type {Record<string, (() => void) | undefined>} */
const SHORTCUTS = {
  "/": () => list.filter.focus(),
  n: create,
  p: () => view instanceof StreamView && view.togglePause(),
  g: () => byId("place", HTMLElement).focus(),
  s: () => byId("wanted", HTMLElement).focus(),
  a: () => compose.box.focus(),
};

document.onkeydown = (event) => {
  const field = event.target instanceof HTMLElement && event.target.matches("input, textarea, select") ? event.target : null;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") field?.blur();
  const shortcut = field ? undefined : SHORTCUTS[event.key];
  if (!shortcut) return;
  event.preventDefault();
  shortcut();
};

// A dialog gives the focus back to the button that opened it, which by then may be disabled or gone.
document.addEventListener("close", () => document.activeElement?.matches("body, dialog:not([open]) *") && focusView(), true);
window.onhashchange = openAndFocus;
byId("new", HTMLButtonElement).onclick = create;
byId("reopen", HTMLButtonElement).onclick = openAndFocus;
offerToken(() => {
  compose.forgetRefusals();
  list.turnTo();
  open();
});
list.start(go);
open();
