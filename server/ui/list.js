// The list of streams: one page at a time, filtered by the server.

import * as api from "./api.js";
import { byId, make, setText } from "./dom.js";
import { explain, size } from "./format.js";

const PAGE_STREAMS = 100;
/** A page may be empty and yet have a next one, where a token hides streams. This many are passed over. */
const MAX_EMPTY_PAGES = 10;
const TYPING_MS = 120;

export const filter = byId("filter", HTMLInputElement);
const list = byId("streams", HTMLUListElement);
const previousButton = byId("previous", HTMLButtonElement);
const nextButton = byId("next", HTMLButtonElement);

/** Where each page up to the one that is shown begins. */
let bookmarks = [""];
/** @type {string | null} */
let next = null;
/** @type {Map<string, HTMLLIElement>} */
let rows = new Map();
/** @type {AbortController | undefined} */
let loading;
let selected = "";
let typing = 0;

/** @param {string} path */
export const linkTo = (path) => `#/${api.encodePath(path)}`;

/** @param {string} path */
export function select(path) {
  selected = path;
  rows.forEach((row, rowPath) => (row.children[0].ariaCurrent = rowPath === path ? "page" : null));
}

export async function refresh() {
  loading?.abort();
  const { signal } = (loading = new AbortController());
  const prefix = filter.value;
  /** @type {api.Page} */
  let page = { streams: [], next: bookmarks.at(-1) ?? "" };
  try {
    for (let tries = 0; page.next !== null && page.streams.length === 0 && tries < MAX_EMPTY_PAGES; tries++) {
      page = await api.list({ prefix, after: page.next, limit: String(PAGE_STREAMS) }, signal);
    }
    show(page);
    const isAll = page.next === null && bookmarks.length === 1;
    const absence = !isAll ? "No streams on this page." : prefix ? "No stream’s path starts with that." : "No streams to show.";
    setText("list-empty", page.streams.length > 0 ? "" : absence);
    setText("list-error", "");
  } catch (error) {
    if (signal.aborted) return;
    const isRefused = error instanceof api.ApiError && [401, 403].includes(error.status);
    if (isRefused) show({ streams: [], next: null });
    setText("list-empty", "");
    setText("list-error", isRefused && !api.credential.token ? "A token is needed to list streams." : explain(error));
  }
  loading = undefined;
}

/** Leaves a slow request to finish. */
export function refreshIfIdle() {
  if (!loading) refresh();
}

/** @param {string[]} pages */
export function turnTo(pages = [""]) {
  clearTimeout(typing);
  bookmarks = pages;
  next = null;
  list.scrollTop = 0;
  return refresh();
}

/**
 * Rows stay in place, so that a refresh disturbs neither the focus nor a click.
 * @param {api.Page} page
 */
function show(page) {
  const before = rows;
  rows = new Map(page.streams.map((stream) => [stream.path, fill(before.get(stream.path) ?? newRow(stream.path), stream)]));
  before.forEach((row, path) => rows.has(path) || row.remove());
  [...rows.values()].forEach((row, index) => row.isConnected || list.insertBefore(row, list.children[index] ?? null));
  select(selected);
  setTabStop(list.querySelector("a:focus") ?? list.querySelector("[aria-current]") ?? list.querySelector("a"));

  next = page.next;
  previousButton.disabled = bookmarks.length === 1;
  nextButton.disabled = next === null;
  byId("pages", HTMLElement).hidden = previousButton.disabled && nextButton.disabled;
  setText("page", `Page ${bookmarks.length}`);
}

/** @param {string} path */
function newRow(path) {
  const link = make("a", "", make("span", "path", path), make("span", "hint"), make("span", "hint"));
  link.href = linkTo(path);
  return make("li", "", link);
}

/**
 * @param {HTMLLIElement} row
 * @param {api.Listed} stream
 */
function fill(row, stream) {
  const [facts, stored] = row.querySelectorAll(".hint");
  const words = [stream.closed && "closed", stream.durability === "ephemeral" && "ephemeral", stream.content_type];
  setText(facts, words.filter(Boolean).join(" · "));
  setText(stored, size(stream.size));
  return row;
}

/**
 * Tab passes the list in one step; arrows move within it.
 * @param {Element | null} stop
 */
function setTabStop(stop) {
  list.querySelectorAll("a").forEach((link) => (link.tabIndex = link === stop ? 0 : -1));
}

filter.oninput = () => {
  clearTimeout(typing);
  typing = window.setTimeout(() => turnTo(), TYPING_MS);
};

filter.onkeydown = async (event) => {
  if (event.isComposing || !["ArrowDown", "Enter"].includes(event.key)) return;
  event.preventDefault();
  await turnTo();
  const first = list.querySelector("a");
  if (event.key === "ArrowDown") first?.focus();
  // With no match, the server says why the path cannot be read.
  else if (first || filter.value) location.hash = first?.hash ?? linkTo(filter.value);
};

list.onkeydown = (event) => {
  const links = [...list.querySelectorAll("a")];
  const at = links.findIndex((link) => link === event.target);
  /** @type {Record<string, HTMLElement | undefined>} */
  const targets = { ArrowDown: links[at + 1], ArrowUp: links[at - 1] ?? filter, Home: links[0], End: links.at(-1) };
  if (!(event.key in targets)) return;
  event.preventDefault();
  targets[event.key]?.focus();
};

list.addEventListener("focusin", () => setTabStop(list.querySelector("a:focus") ?? list.querySelector("a")));
previousButton.onclick = () => bookmarks.length > 1 && turnTo(bookmarks.slice(0, -1));
nextButton.onclick = () => next !== null && turnTo([...bookmarks, next]);
