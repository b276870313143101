// Numbers, bytes and errors as text.

import { ApiError } from "./api.js";

const ROW_BYTES = 16;
const HEX = Array.from({ length: 256 }, (_, byte) => byte.toString(16).padStart(2, "0"));
const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

/** @param {number} value */
export const number = (value) => NUMBER.format(value);

/**
 * @param {number} value
 * @param {string} noun
 */
export const count = (value, noun) => `${number(value)} ${noun}${number(value) === "1" ? "" : "s"}`;

/** @param {number} bytes */
export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${number(bytes / 1024 ** power)} ${units[power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const units = Object.entries({ day: 86400, hour: 3600, minute: 60 });
  const [name, length] = units.find(([, length]) => seconds % length === 0) ?? ["second", 1];
  return count(seconds / length, name);
}

/**
 * As `hexdump -C` writes it.
 * @param {Uint8Array} bytes
 * @param {number} position Of the first byte.
 */
export function hexDump(bytes, position) {
  const rows = [];
  for (let at = 0; at < bytes.length; at += ROW_BYTES) {
    const row = [...bytes.subarray(at, at + ROW_BYTES)];
    const hex = row.map((byte, index) => (index === ROW_BYTES / 2 ? " " : "") + HEX[byte]).join(" ");
    const text = row.map((byte) => (byte >= 0x20 && byte < 0x7f ? String.fromCharCode(byte) : ".")).join("");
    rows.push(`${(position + at).toString(16).padStart(8, "0")}  ${hex.padEnd(ROW_BYTES * 3)}  |${text}|`);
  }
  return rows.join("\n");
}

/** @param {string} text */
export function parseHex(text) {
  const words = text.trim().split(/\s+/);
  if (!words.every((word) => word.length % 2 === 0 && /^[0-9a-f]+$/i.test(word))) {
    throw new Error("hex is pairs of the digits 0–9 and a–f, such as 00 ff 1a");
  }
  return Uint8Array.from(words.join("").match(/../g) ?? [], (pair) => parseInt(pair, 16));
}

/** @param {string} text */
export const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;

/** @param {unknown} error */
export function explain(error) {
  if (!(error instanceof ApiError)) return sentence(error instanceof Error ? error.message : String(error));
  const cause = error.code === "FORBIDDEN" ? `not allowed: ${error.message}` : error.message;
  return sentence(error.code ? `${cause} (${error.code})` : cause);
}
