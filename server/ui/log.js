// The last messages. What is kept and drawn is bounded, however fast they come and however long the pause.

import { make } from "./dom.js";
import { count, hexDump, size } from "./format.js";
import { layOut, separators } from "./json.js";

const MAX_ENTRIES = 200;
/** Drawn at once from a stream that outruns the page, where the next drawing will replace them anyway. */
const HURRIED_ENTRIES = 30;
const MAX_BYTES = 128 << 10;
/** Of one entry: the start of a JSON message, or the end of other data. */
const MAX_ENTRY_BYTES = 32 << 10;
/** A message with more pieces is not coloured, which would take an element for each. */
const MAX_COLOURED_PIECES = 400;
/** The most of a UTF-8 character that can lie before a cut. */
const LEAD_BYTES = 3;

/**
 * @typedef {"formatted" | "text" | "hex"} View
 * @typedef {object} Message
 * @property {Uint8Array} bytes
 * @property {number} size Before any cut.
 * @property {Uint8Array} lead The bytes before these, in which their first character may begin.
 * @property {number} position
 * @property {Date | undefined} received
 * @property {boolean} isEphemeral
 * @typedef {{ note: string, isWarning: boolean }} Note
 * @typedef {Message | Note} Entry
 */

/** @param {Entry} entry */
const weight = (entry) => ("bytes" in entry ? entry.bytes.length : 0);

/**
 * Removes the oldest entries until the rest are within the bounds, and returns them.
 * @param {Entry[]} entries
 */
function trim(entries, most = MAX_ENTRIES) {
  let [first, bytes] = [entries.length, 0];
  while (first > 0 && entries.length - first < most && (bytes += weight(entries[first - 1])) <= MAX_BYTES) first--;
  return entries.splice(0, first);
}

export class Log {
  /** @type {Entry[]} One for each row. */
  #shown = [];
  /** @type {Entry[]} */
  #waiting = [];
  /** Since the last drawing, in messages on a JSON stream and otherwise in bytes. */
  #arrived = 0;
  #lead = new Uint8Array();
  /** Of the list at the last drawing. An error below it, or a smaller window, must not lose the end. */
  #height = 0;
  #list;
  #isJson;
  #view;

  /**
   * @param {HTMLElement} list
   * @param {boolean} isJson
   * @param {View} view
   */
  constructor(list, isJson, view) {
    this.#list = list;
    this.#isJson = isJson;
    this.#view = view;
    list.replaceChildren();
  }

  /** How much has come since the last drawing, in words. */
  get backlog() {
    return this.#arrived > 0 ? this.#describe(this.#arrived) : "";
  }

  /**
   * @param {import("./follow.js").Batch} batch
   * @returns {number} How much it held, in messages on a JSON stream and otherwise in bytes.
   */
  add({ bytes, isLive, isEphemeral, position }) {
    const common = { received: isLive ? new Date() : undefined, isEphemeral, lead: this.#lead, position: 0 };
    let amount = bytes.length;
    // Entries hold copies: a view would keep the whole batch alive.
    if (this.#isJson) {
      const cuts = separators(bytes);
      amount = cuts.length - 1;
      for (let index = Math.max(0, amount - MAX_ENTRIES); index < amount; index++) {
        const message = bytes.subarray(cuts[index] + 1, cuts[index + 1]);
        this.#waiting.push({ ...common, bytes: message.slice(0, MAX_ENTRY_BYTES), size: message.length });
      }
    } else {
      const cut = Math.max(0, bytes.length - MAX_ENTRY_BYTES);
      /** @param {number} at */
      const leadAt = (at) => Uint8Array.of(...common.lead, ...bytes.subarray(0, at).slice(-LEAD_BYTES)).slice(-LEAD_BYTES);
      const kept = { bytes: bytes.slice(cut), lead: leadAt(cut), position: (position ?? 0) + cut };
      this.#waiting.push({ ...common, ...kept, size: bytes.length });
      this.#lead = leadAt(bytes.length);
    }
    this.#arrived += amount;
    trim(this.#waiting);
    return amount;
  }

  /**
   * @param {string} note
   * @param {boolean} isWarning
   */
  note(note, isWarning) {
    this.#lead = new Uint8Array();
    this.#waiting.push({ note, isWarning });
    trim(this.#waiting);
  }

  /** @param {View} view */
  setView(view) {
    this.#view = view;
    this.#keepingPlace(() => this.#list.replaceChildren(...this.#shown.map((entry) => this.#row(entry))));
  }

  /**
   * Draws what has come.
   * @param {boolean} isResuming If so, all that was kept is drawn, however much it is.
   */
  draw(isResuming) {
    if (this.#waiting.length === 0 && this.#list.clientHeight === this.#height) return;
    if (!isResuming && this.#isJson && this.#arrived > MAX_ENTRIES) trim(this.#waiting, HURRIED_ENTRIES);
    const entries = this.#waiting.splice(0);
    const kept = entries.reduce((sum, entry) => sum + ("size" in entry ? (this.#isJson ? 1 : entry.size) : 0), 0);
    const skipped = this.#arrived - kept;
    this.#arrived = 0;
    if (skipped > 0) entries.unshift({ note: `${this.#describe(skipped)} passed without being shown.`, isWarning: false });
    this.#shown.push(...entries);
    // One more than can wait, for that note.
    const removed = trim(this.#shown, MAX_ENTRIES + 1);
    this.#keepingPlace(() => {
      removed.forEach(() => this.#list.firstChild?.remove());
      this.#list.append(...entries.map((entry) => this.#row(entry)));
    });
  }

  /** @param {number} amount */
  #describe(amount) {
    return this.#isJson ? count(amount, "message") : size(amount);
  }

  /**
   * Stays at the end, unless the reader has scrolled away from it.
   * @param {() => void} change
   */
  #keepingPlace(change) {
    const list = this.#list;
    const wasAtEnd = list.scrollHeight - list.scrollTop - Math.max(list.clientHeight, this.#height) < 48;
    this.#height = list.clientHeight;
    change();
    if (wasAtEnd) list.scrollTop = list.scrollHeight;
  }

  /** @param {Entry} entry */
  #row(entry) {
    if ("note" in entry) return make("li", entry.isWarning ? "note warning" : "note", entry.note);
    const time = make("span", "hint", entry.received?.toTimeString().slice(0, 8) ?? "earlier");
    const facts = make("span", "hint", `${entry.isEphemeral ? "ephemeral · " : ""}${size(entry.size)}`);
    const row = make("li", "message", time, this.#body(entry), facts);
    if (entry.bytes.length < entry.size) {
      row.append(make("p", "hint", `Only the ${this.#isJson ? "first" : "last"} ${size(entry.bytes.length)} are shown.`));
    }
    return row;
  }

  /** @param {Message} message */
  #body({ bytes, lead, position }) {
    if (this.#view === "hex") return make("pre", "hex", hexDump(bytes, position));
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    decoder.decode(lead, { stream: true });
    const text = decoder.decode(bytes, { stream: true });
    if (this.#view === "text") return make("pre", "", text);
    const pieces = layOut(text);
    if (pieces.length > MAX_COLOURED_PIECES) return make("pre", "", pieces.map(({ text }) => text).join(""));
    return make("pre", "", ...pieces.map(({ text, kind }) => (kind ? make("span", kind, text) : text)));
  }
}
