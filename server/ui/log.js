// The scrolling box: some pages of a stream that follow each other. It is bounded, and keeps the reader's place.

import { byId, make, setText } from "./dom.js";
import { LEAD_BYTES, decode, rowsOf } from "./rows.js";

/**
 * @typedef {import("./api.js").Page} Page
 * @typedef {{ page: Page, notice: string, lead: Uint8Array | undefined, rows: HTMLElement[] }} Shown
 * @typedef {object} Target A page's nth message, or some of its bytes.
 * @property {number} index
 * @property {number} length
 * @property {Uint8Array} [prefix] What the page must begin with. Ephemeral data that has expired would shift the index.
 */

const MOST = { json: { rows: 600, bytes: 2 << 20 }, other: { rows: 1500, bytes: 128 << 10 } };
/** In heights of the box. More is loaded when an end is nearer than the first, and dropped only beyond the second. */
const [LOAD_DISTANCE, DROP_DISTANCE] = [1, 2];

const box = byId("log", HTMLElement);
const list = byId("rows", HTMLElement);

export class Log {
  /** It stays at the end as more arrives. */
  isFollowing = true;
  /** Its last page ends where the stream does. */
  hasTail = false;
  /** @type {Shown[]} */
  #shown = [];
  /** Where it was scrolled to after the last change, to tell the reader's scrolling from its own. */
  #top = 0;
  #isJson;
  #view;

  /**
   * @param {boolean} isJson
   * @param {import("./rows.js").View} view
   */
  constructor(isJson, view) {
    this.#isJson = isJson;
    this.#view = view;
    list.replaceChildren();
    list.className = view;
    this.setEdges("", "");
  }

  get first() {
    return this.#shown.at(0)?.page;
  }

  get last() {
    return this.#shown.at(-1)?.page;
  }

  get isNearTop() {
    return box.clientHeight > 0 && box.scrollTop < LOAD_DISTANCE * box.clientHeight;
  }

  get isNearBottom() {
    return this.#hiddenBelow < LOAD_DISTANCE * box.clientHeight;
  }

  get isFull() {
    const rows = this.#shown.reduce((sum, { rows }) => sum + Math.max(rows.length, 1), 0);
    const bytes = this.#shown.reduce((sum, { page }) => sum + page.bytes.length, 0);
    const most = MOST[this.#isJson ? "json" : "other"];
    return rows > most.rows || bytes > most.bytes;
  }

  get #hiddenBelow() {
    return box.scrollHeight - box.scrollTop - box.clientHeight;
  }

  /** Scrolling up stops the following, and scrolling down to the very end of the stream starts it again. */
  noteScrolling() {
    const isAtBottom = this.#hiddenBelow < 2;
    if (box.scrollTop > this.#top && isAtBottom && this.hasTail) this.isFollowing = true;
    else if (box.scrollTop < this.#top && !isAtBottom) this.isFollowing = false;
    this.#settle();
  }

  /**
   * Shows this page alone.
   * @param {Page} page
   * @param {string} notice
   * @param {Target | "start" | "end"} place
   */
  reset(page, notice, place) {
    this.#shown = [this.#draw(page, notice, undefined)];
    list.replaceChildren(...this.#shown[0].rows);
    this.isFollowing = place === "end";
    box.scrollTop = 0;
    if (typeof place === "object") this.#point(this.#shown[0].rows.slice(notice ? 1 : 0), page, place);
    this.#settle();
  }

  /**
   * @param {Page} page
   * @param {string} notice
   */
  append(page, notice) {
    this.noteScrolling();
    const previous = this.#shown[this.#shown.length - 1];
    if (page.nextOffset === previous.page.nextOffset && !notice) return;
    const shown = this.#draw(page, notice, leadAfter(previous));
    this.#shown.push(shown);
    list.append(...shown.rows);
    this.#settle();
    this.#changeAbove(() => this.#dropFarPages(0));
  }

  /**
   * @param {Page} page
   * @param {string} notice
   */
  prepend(page, notice) {
    this.#changeAbove(() => {
      const [shown, next] = [this.#draw(page, notice, undefined), this.#shown[0]];
      // A character may begin in the new page and end in the next.
      const piece = next.rows[next.notice ? 1 : 0];
      next.lead = leadAfter(shown);
      if (this.#view === "text" && piece) setText(piece, decode(next.page.bytes, next.lead));
      this.#shown.unshift(shown);
      list.prepend(...shown.rows);
    });
    this.#dropFarPages(-1);
    this.#settle();
  }

  /**
   * Sets the lines above the first row and below the last.
   * @param {string} above
   * @param {string} below
   */
  setEdges(above, below) {
    this.#changeAbove(() => setText("above", above));
    setText("below", below);
    this.#settle();
  }

  /** @param {import("./rows.js").View} view */
  setView(view) {
    const { top } = box.getBoundingClientRect();
    const isInView = (/** @type {HTMLElement} */ row) => row.getBoundingClientRect().bottom > top;
    const index = this.#shown.flatMap(({ rows }) => rows).findIndex(isInView);
    list.className = this.#view = view;
    this.#shown = this.#shown.map(({ page, notice, lead }) => this.#draw(page, notice, lead));
    list.replaceChildren(...this.#shown.flatMap(({ rows }) => rows));
    if (index >= 0) scrollTo(list.children[index]);
    this.#settle();
  }

  /**
   * @param {Page} page
   * @param {string} notice
   * @param {Uint8Array | undefined} lead
   * @returns {Shown}
   */
  #draw(page, notice, lead) {
    const rows = rowsOf(page, this.#view, lead);
    return { page, notice, lead, rows: notice ? [make("p", "note warning", notice), ...rows] : rows };
  }

  /**
   * @param {HTMLElement[]} rows
   * @param {Page} page
   * @param {Target} target
   */
  #point(rows, page, { index, length }) {
    const row = rows[this.#isJson ? index : 0];
    if (!row) return;
    if (this.#view !== "text") {
      row.classList.add("target");
      return scrollTo(row);
    }
    const text = row.textContent ?? "";
    const [from, to] = [index, index + Math.max(length, 1)].map((end) => decode(page.bytes.subarray(0, end), undefined).length);
    const mark = make("mark", "", text.slice(from, to));
    row.replaceChildren(text.slice(0, from), mark, text.slice(to));
    scrollTo(mark);
  }

  /** @param {0 | -1} end */
  #dropFarPages(end) {
    const { top, bottom, height } = box.getBoundingClientRect();
    const dropped = [];
    while (this.#shown.length > 1 && this.isFull) {
      const rows = this.#shown.at(end)?.rows ?? [];
      const edge = rows.at(-1 - end)?.getBoundingClientRect();
      if (edge && (end === 0 ? top - edge.bottom : edge.top - bottom) < DROP_DISTANCE * height) break;
      dropped.push(...rows);
      this.#shown.splice(end, 1);
    }
    dropped.forEach((row) => row.remove());
  }

  /**
   * Makes a change above what is in view, without moving that.
   * @param {() => void} change
   */
  #changeAbove(change) {
    this.noteScrolling();
    const end = () => list.getBoundingClientRect().bottom;
    const before = end();
    change();
    const moved = end() - before;
    if (moved !== 0) box.scrollTop += moved;
    this.#settle();
  }

  #settle() {
    if (this.isFollowing && this.#hiddenBelow >= 1) box.scrollTop = box.scrollHeight;
    this.#top = box.scrollTop;
  }
}

/** @param {Shown} shown */
function leadAfter({ page, lead }) {
  return Uint8Array.of(...(lead ?? []), ...page.bytes.subarray(-LEAD_BYTES)).slice(-LEAD_BYTES);
}

/**
 * Scrolls only the box, where `scrollIntoView` would move the whole page too.
 * @param {Element} element
 */
function scrollTo(element) {
  box.scrollTop += element.getBoundingClientRect().top - box.getBoundingClientRect().top;
}
