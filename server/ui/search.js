// Finds text in a whole stream. Bytes are matched as they are stored, so each hit has an exact place.

import { number, parseHex } from "./format.js";
import { messagesOf, scan } from "./pages.js";

/**
 * @typedef {import("./api.js").Page} Page
 * @typedef {object} Hit
 * @property {string} label
 * @property {[string, string, string]} excerpt The match, with a little of what lies on each side.
 * @property {import("./api.js").Query} start Where to read from, to show it.
 * @property {import("./log.js").Target} target
 */

const CONTEXT_BYTES = 40;
/** Gives one character for each byte. */
const BYTEWISE = new TextDecoder("latin1");

/** @param {Uint8Array} bytes */
const literal = (bytes) => BYTEWISE.decode(bytes).replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

/**
 * Matches the text in either letter case, and in JSON also where it is escaped.
 * @param {string} text
 * @param {boolean} isJson
 */
function patternOf(text, isJson) {
  /** @param {string} character */
  function escapes(character) {
    const units = character.split("").map((unit) => unit.charCodeAt(0).toString(16).padStart(4, "0"));
    const spellings = [units, units.map((unit) => unit.toUpperCase())].map((digits) => `\\u${digits.join("\\u")}`);
    return [character === "/" ? "\\/" : JSON.stringify(character).slice(1, -1), ...spellings];
  }
  const choices = [...text].map((character) => {
    const cases = [character, character.toLowerCase(), character.toUpperCase()];
    const spellings = new Set(isJson ? [...cases.flatMap(escapes), ...cases] : cases);
    return `(?:${[...spellings].map((spelling) => literal(new TextEncoder().encode(spelling))).join("|")})`;
  });
  return choices.join("");
}

/**
 * @param {Uint8Array} bytes
 * @param {RegExpExecArray} match
 * @returns {Hit["excerpt"]}
 */
function excerptOf(bytes, { index, 0: found }) {
  const end = index + found.length;
  const text = (/** @type {number} */ from, /** @type {number} */ to) => new TextDecoder().decode(bytes.subarray(Math.max(from, 0), to));
  return [text(index - CONTEXT_BYTES, index).replace(/^\uFFFD+/, ""), text(index, end), text(end, end + 4 * CONTEXT_BYTES)];
}

/**
 * Gives the hits in order, and after each page the offset that it has reached.
 * @param {import("./api.js").Head} stream
 * @param {string} text
 * @param {boolean} isHex
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Hit | string>}
 */
export async function* search(stream, text, isHex, signal) {
  const pattern = new RegExp(isHex ? literal(parseHex(text)) : patternOf(text, stream.format === "json"), "g");
  /** @type {Page | undefined} */
  let previous;
  for await (const page of scan(stream, true, signal)) {
    // No character takes more than six bytes in any case.
    yield* stream.format === "json" ? inMessages(page, pattern) : inBytes(page, previous, 6 * text.length, pattern);
    yield page.nextOffset;
    previous = page;
  }
}

/**
 * @param {Page} page
 * @param {RegExp} pattern
 * @returns {Generator<Hit>}
 */
function* inMessages(page, pattern) {
  const whole = BYTEWISE.decode(page.bytes);
  if (whole.search(pattern) < 0) return;
  for (const [index, { bytes, at, number }] of messagesOf(page).entries()) {
    const [match] = whole.slice(at, at + bytes.length).matchAll(pattern);
    if (!match) continue;
    const [excerpt, prefix] = [excerptOf(bytes, match), page.bytes.subarray(0, at + bytes.length)];
    if (number === undefined) yield { label: "ephemeral", excerpt, start: { offset: page.firstOffset }, target: { index, length: 1, prefix } };
    else yield { label: `#${number}`, excerpt, start: { "from-message": number }, target: { index: 0, length: 1 } };
  }
}

/**
 * @param {Page} page
 * @param {Page | undefined} previous
 * @param {number} overlap How far before the page a match may begin.
 * @param {RegExp} pattern
 * @returns {Generator<Hit>}
 */
function* inBytes(page, previous, overlap, pattern) {
  const carried = previous?.bytes.subarray(-overlap) ?? new Uint8Array();
  const bytes = new Uint8Array(carried.length + page.bytes.length);
  bytes.set(carried);
  bytes.set(page.bytes, carried.length);
  for (const match of BYTEWISE.decode(bytes).matchAll(pattern)) {
    const [at, length] = [match.index - carried.length, match[0].length];
    if (at + length <= 0) continue;
    const holder = at < 0 && previous ? previous : page;
    const [index, excerpt] = [at < 0 ? holder.bytes.length + at : at, excerptOf(bytes, match)];
    const [byte, prefix] = [holder.first + index, holder.bytes.subarray(0, index + length)];
    if (holder.ephemeralBytes === 0) yield { label: `byte ${number(byte)}`, excerpt, start: { "from-byte": byte }, target: { index: 0, length } };
    else yield { label: "recent", excerpt, start: { offset: holder.firstOffset }, target: { index, length, prefix } };
  }
}
