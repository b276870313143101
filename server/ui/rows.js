// How a page of a stream is drawn: a row for each message, a block of hex, or a piece of flowing text.

import { showMessage } from "./dialogs.js";
import { make } from "./dom.js";
import { clockTime, hexDump, number, size } from "./format.js";
import { layOut } from "./json.js";
import { messagesOf } from "./pages.js";

/** @typedef {"formatted" | "sent" | "text" | "hex"} View */

/** How much of a message its row shows. */
const ROW_BYTES = 4 << 10;
/** A message with more pieces is not coloured, which would take an element for each. */
const MAX_COLOURED_PIECES = 400;
/** The most of a UTF-8 character that can lie before a cut. */
export const LEAD_BYTES = 3;

/**
 * @param {import("./api.js").Page} page
 * @param {View} view
 * @param {Uint8Array | undefined} lead The bytes before the page, if they are known.
 * @returns {HTMLElement[]}
 */
export function rowsOf(page, view, lead) {
  if (view === "formatted" || view === "sent") return messagesOf(page).map((message) => messageRow(message, view));
  if (page.bytes.length === 0) return [];
  // Only the first commit's time is known, since a page of tokens can hold thousands.
  const [time, isOneCommit] = [page.commits[0]?.time, page.commits[0]?.length === page.bytes.length];
  const ephemeral = page.ephemeralBytes === page.bytes.length ? "ephemeral" : page.ephemeralBytes > 0 ? "partly ephemeral" : "";
  if (view === "hex") {
    // Ephemeral bytes have no place among the durable ones, so such a block counts from its own start.
    const dump = make("pre", "hex", hexDump(page.bytes, ephemeral ? 0 : page.first));
    return [make("div", "message bytes", dump, facts(time, ephemeral, page.bytes.length, !isOneCommit))];
  }
  const piece = make("span", "", decode(page.bytes, lead ?? (page.first > 0 ? undefined : new Uint8Array())));
  piece.title = [`From byte ${number(page.first)}`, time && `committed ${isOneCommit ? "at" : "from"} ${clockTime(time)}`, ephemeral].filter(Boolean).join(", ");
  return [piece];
}

/**
 * Leaves out an unfinished character at the end, and finishes one that `lead` began.
 * @param {Uint8Array} bytes
 * @param {Uint8Array | undefined} lead If it is not known, the rest of a character that it began is left out too.
 */
export function decode(bytes, lead) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  decoder.decode(lead, { stream: true });
  const text = decoder.decode(bytes, { stream: true });
  return lead ? text : text.replace(/^\uFFFD{1,3}/, "");
}

/**
 * @param {string | undefined} time
 * @param {string} remark
 * @param {number} bytes
 * @param {boolean} isFirstTime Later bytes may have been committed later.
 */
function facts(time, remark, bytes, isFirstTime = false) {
  const from = isFirstTime ? "from " : "";
  const line = make("span", "hint facts", [time && from + clockTime(time), remark, size(bytes)].filter(Boolean).join(" · "));
  if (time) line.title = `Committed ${from}${time}`;
  return line;
}

/**
 * @param {import("./pages.js").Message} message
 * @param {"formatted" | "sent"} view
 */
function messageRow(message, view) {
  const { bytes, time } = message;
  const text = decode(bytes.subarray(0, ROW_BYTES), new Uint8Array());
  const pieces = view === "sent" ? [{ text, kind: "" }] : layOut(text);
  const isColoured = pieces.length <= MAX_COLOURED_PIECES;
  const body = make("pre", "", ...pieces.map(({ text, kind }) => (kind && isColoured ? make("span", kind, text) : text)));
  body.normalize();
  const label = make("span", "hint number", message.number === undefined ? "" : `#${message.number}`);
  const row = make("div", "message", label, body, facts(time, message.number === undefined ? "ephemeral" : "", bytes.length));
  if (bytes.length > ROW_BYTES) {
    const open = make("button", "", `Open all ${size(bytes.length)}`);
    open.onclick = () => showMessage(message, view === "formatted");
    row.append(make("p", "hint", `Only the first ${size(ROW_BYTES)} are shown. `, open));
  }
  return row;
}
