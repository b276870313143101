// The list of streams: one page at a time, filtered by the server. It can also count all that the filter matches.

import * as api from "./api.js";
import { byId, make, setText } from "./dom.js";
import { clockTime, count, explain, size } from "./format.js";
import { ApiError, ROOT, credential } from "./http.js";
import { Poller } from "./poller.js";

const PAGE_STREAMS = 100;
/** A page may be empty and yet have a next one, where a token hides streams. This many are passed over. */
const MAX_EMPTY_PAGES = 10;
const TYPING_MS = 120;
const REFRESH_MS = 3000;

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
let counting = new AbortController();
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
  /** @type {api.Listing} */
  let page = { streams: [], next: bookmarks.at(-1) ?? "" };
  try {
    for (let tries = 0; page.next !== null && page.streams.length === 0 && tries < MAX_EMPTY_PAGES; tries++) {
      page = await api.list({ prefix, after: page.next, limit: PAGE_STREAMS }, signal);
    }
    show(page);
    const isAll = page.next === null && bookmarks.length === 1;
    const noMatch = prefix.startsWith("/") ? "A path has no leading slash: write chat/42, not /chat/42." : "No stream’s path starts with that.";
    const absence = !isAll ? "No streams on this page." : prefix ? noMatch : "No streams to show.";
    if (!prefix) welcome(isAll && page.streams.length === 0);
    setText("list-empty", page.streams.length > 0 ? "" : absence);
    setText("list-error", "");
  } catch (error) {
    if (signal.aborted) return;
    const isRefused = error instanceof ApiError && [401, 403].includes(error.status);
    if (isRefused) show({ streams: [], next: null });
    welcome(false);
    setText("list-empty", "");
    setText("list-error", isRefused && !credential.token ? "A token is needed to list streams." : explain(error));
  }
  loading = undefined;
}

/** @param {boolean} isEmpty */
function welcome(isEmpty) {
  // A credential, or the lack of one, may hide streams that exist.
  setText("welcome-title", isEmpty ? "No streams to show yet" : "Choose a stream");
  byId("welcome-some", HTMLElement).hidden = isEmpty;
  byId("welcome-none", HTMLElement).hidden = !isEmpty;
  setText("welcome-command", `curl -X PUT ${new URL("stream/chat/42", ROOT)} \\\n  -H 'Content-Type: application/json'`);
}

/** On request only, since the server counts every stream afresh. */
async function countUsage() {
  counting.abort();
  const [{ signal }, prefix] = [(counting = new AbortController()), filter.value];
  setText("usage", "Counting…");
  try {
    const { streams, bytes } = await api.usage(prefix, signal);
    const time = clockTime(new Date().toISOString()).slice(0, 8);
    setText("usage", `${count(streams, "stream")} and ${size(bytes)} ${prefix ? `under ${prefix}` : "in all"}, at ${time}`);
  } catch (error) {
    if (!signal.aborted) setText("usage", explain(error));
  }
}

export function focus() {
  const stop = list.querySelector("a[tabindex='0']");
  (stop instanceof HTMLElement ? stop : filter).focus();
}

/**
 * Keeps the list fresh.
 * @param {(link: string) => void} go Opens a stream.
 */
export function start(go) {
  new Poller(async () => {
    // A slow request is left to finish.
    if (!loading) await refresh();
    return REFRESH_MS;
  }, new AbortController().signal);

  list.onclick = (event) => {
    const link = event.target instanceof Element ? event.target.closest("a") : null;
    if (link?.hash === location.hash) go(link.hash);
  };
  filter.onkeydown = async (event) => {
    if (event.isComposing || !["ArrowDown", "Enter"].includes(event.key)) return;
    event.preventDefault();
    await turnTo();
    // If the listing has failed, the rows are those of an earlier filter.
    const first = [...rows].find(([path]) => path.startsWith(filter.value))?.[1].querySelector("a");
    if (event.key === "ArrowDown") first?.focus();
    // With no match, the server says why the path cannot be read.
    else if (first || filter.value) go(first?.hash ?? linkTo(filter.value));
  };
}

/** @param {string[]} pages */
export function turnTo(pages = [""]) {
  clearTimeout(typing);
  if (pages.length === 1) {
    counting.abort();
    setText("usage", "");
  }
  bookmarks = pages;
  next = null;
  list.scrollTop = 0;
  return refresh();
}

/**
 * Rows stay in place, so that a refresh disturbs neither the focus nor a click.
 * @param {api.Listing} page
 */
function show(page) {
  const before = rows;
  rows = new Map(page.streams.map((stream) => [stream.path, fill(before.get(stream.path) ?? newRow(stream.path), stream)]));
  const focused = document.activeElement;
  before.forEach((row, path) => rows.has(path) || row.remove());
  [...rows.values()].forEach((row, index) => row.isConnected || list.insertBefore(row, list.children[index] ?? null));
  select(selected);
  setTabStop(list.querySelector("a:focus") ?? list.querySelector("[aria-current]") ?? list.querySelector("a"));

  next = page.next;
  previousButton.disabled = bookmarks.length === 1;
  nextButton.disabled = next === null;
  byId("pages", HTMLElement).hidden = previousButton.disabled && nextButton.disabled;
  setText("page", `Page ${bookmarks.length}`);
  if (!focused?.isConnected || focused.matches("#pages :disabled")) focus();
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
  const closed = stream.close_reason ? `closed: ${stream.close_reason}` : "closed";
  const words = [stream.closed && closed, stream.durability === "ephemeral" && "ephemeral", stream.content_type];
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
byId("count", HTMLButtonElement).onclick = countUsage;
previousButton.onclick = () => bookmarks.length > 1 && turnTo(bookmarks.slice(0, -1));
nextButton.onclick = () => next !== null && turnTo([...bookmarks, next]);
