// Numbers, times, bytes and errors as text.

import { ApiError } from "./http.js";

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

/**
 * Some messages of a JSON stream, or some bytes of any other.
 * @param {import("./api.js").Format} format
 * @param {number} value
 */
export const amount = (format, value) => (format === "json" ? count(value, "message") : size(value));

/**
 * Such as `2030-01-31T13:00:00.250`, in the browser's time zone.
 * @param {Date} time
 */
const local = (time) => new Date(time.getTime() - time.getTimezoneOffset() * 60_000).toISOString().slice(0, -1);

/**
 * In the browser's time zone, and without the date if it is today's.
 * @param {string} time
 */
export function clockTime(time) {
  const [date, clock] = local(new Date(time)).split("T");
  return local(new Date()).startsWith(date) ? clock : `${date} ${clock}`;
}

/**
 * Takes what `clockTime` gives, also cut short, and RFC 3339. Gives RFC 3339.
 * @param {string} text
 */
export function parseTime(text) {
  const parts = /^(\d{4}-\d\d-\d\d)?[T ]?(?:(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|[+-]\d\d:\d\d)?)?$/.exec(text.toUpperCase());
  const [, date = local(new Date()).slice(0, 10), hour = "0", rest = ":00", zone = ""] = parts ?? [];
  const whole = `${date}T${hour.padStart(2, "0")}${rest}${zone}`;
  // The round trip catches a day such as 30 February, which Date would move into March.
  if (!parts || Number.isNaN(Date.parse(whole)) || !new Date(date).toISOString().startsWith(date)) {
    throw new Error("give a number, or a time such as 14:05 or 2030-01-31 14:05:30");
  }
  // The server keeps microseconds, which Date would drop.
  return zone && rest.includes(".") ? whole : new Date(whole).toISOString();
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
