// Ties the list, the open stream and the dialogs to the address and the keyboard.

import { askToCreate, offerToken } from "./dialogs.js";
import { byId } from "./dom.js";
import * as list from "./list.js";
import { StreamView, draft } from "./stream.js";

const REFRESH_MS = 3000;

/** @type {StreamView | undefined} */
let stream;

/** The path is in the fragment, so that a stream can be linked to. */
function pathInAddress() {
  const encoded = location.hash.replace(/^#\/?/, "");
  try {
    return decodeURIComponent(encoded);
  } catch {
    // Typed by hand, with a % that is no escape.
    return encoded;
  }
}

function open() {
  const path = pathInAddress();
  stream?.leave();
  stream = path ? new StreamView(path, list.refresh) : undefined;
  byId("welcome", HTMLElement).hidden = Boolean(path);
  byId("stream", HTMLElement).hidden = !path;
  document.title = path ? `${path} · Tailwater` : "Tailwater";
  list.select(path);
}

function create() {
  askToCreate((path) => {
    if (path === pathInAddress()) open();
    else location.hash = list.linkTo(path);
    list.refresh();
  });
}

/** @type {Record<string, (() => void) | undefined>} */
const SHORTCUTS = { "/": () => list.filter.focus(), n: create, p: () => stream?.togglePause(), a: () => draft.focus() };

document.onkeydown = (event) => {
  const field = event.target instanceof HTMLElement && event.target.matches("input, textarea, select") ? event.target : null;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") field?.blur();
  const shortcut = field ? undefined : SHORTCUTS[event.key];
  if (!shortcut) return;
  event.preventDefault();
  shortcut();
};

window.onhashchange = () => {
  // A message that was meant for one stream must not go to another.
  draft.form?.reset();
  open();
};
byId("new", HTMLButtonElement).onclick = create;
byId("reopen", HTMLButtonElement).onclick = open;
offerToken(() => {
  list.turnTo();
  open();
});
setInterval(() => {
  if (document.hidden) return;
  list.refreshIfIdle();
  stream?.refresh();
}, REFRESH_MS);

list.refresh();
open();
