// Reading a stream a page at a time, and finding the messages in a page.

import * as api from "./api.js";
import { hasCode } from "./http.js";
import { separators } from "./json.js";

/** A page to be shown. The server gives the times of at most 50 commits. */
export const PAGE_MESSAGES = 50;
export const PAGE_BYTES = { json: 256 << 10, text: 16 << 10, binary: 4 << 10 };
const SCAN_BYTES = 1 << 20;
const SKIM_BYTES = 4 << 20;
const RATE_LIMIT_WAIT_MS = 1000;

/**
 * @typedef {object} Message
 * @property {Uint8Array<ArrayBuffer>} bytes
 * @property {number} at Where it begins in its page.
 * @property {number | undefined} number An ephemeral message has none.
 * @property {string | undefined} time
 */

/**
 * A page that is small enough to show, with its commit times.
 * @param {api.Head} stream
 * @param {api.Query} start
 * @param {AbortSignal} signal
 */
export function readSmall(stream, start, signal) {
  const messages = stream.format === "json" ? { limit: PAGE_MESSAGES, times: PAGE_MESSAGES } : undefined;
  return api.read(stream, { ...start, "max-bytes": PAGE_BYTES[stream.format], times: 1, ...messages }, signal);
}

/**
 * The messages of a JSON page. Their numbers are right if the page is all durable, or came from `readSmall`.
 * @param {api.Page} page
 * @returns {Message[]}
 */
export function messagesOf({ bytes, first, commits }) {
  const cuts = separators(bytes);
  let [number, commit, commitEnd] = [first, -1, 0];
  return cuts.slice(0, -1).map((cut, index) => {
    if (cut >= commitEnd) commitEnd += commits[++commit]?.length ?? Infinity;
    const isEphemeral = commit < commits.length && !commits[commit].time;
    const [at, time] = [cut + 1, commits[commit]?.time];
    return { bytes: bytes.subarray(at, cuts[index + 1]), at, number: isEphemeral ? undefined : number++, time };
  });
}

/**
 * An offset about one small page before the tail. The server can count back only over durable data, so this reads
 * forwards twice: once to count, and once to stop short.
 * @param {api.Head} stream
 * @param {string} offset
 * @param {AbortSignal} signal
 */
export async function skim(stream, offset, signal) {
  const all = await api.read(stream, { offset, "max-bytes": SKIM_BYTES }, signal);
  const [limit, extra] =
    stream.format === "json" ? ["limit", messagesOf(all).length - PAGE_MESSAGES] : ["max-bytes", all.bytes.length - PAGE_BYTES[stream.format]];
  return extra > 0 ? (await api.read(stream, { offset, [limit]: extra }, signal)).nextOffset : offset;
}

/**
 * Every page from the start to the tail that `stream` knows.
 * @param {api.Head} stream
 * @param {boolean} wantsPlaces If so, ephemeral data comes in small pages, which the log can open as they are.
 * @param {AbortSignal} signal
 */
export async function* scan(stream, wantsPlaces, signal) {
  for (let [offset, smallUntil] = ["-1", ""]; ; ) {
    const isSmall = offset < smallUntil;
    const reading = isSmall ? readSmall(stream, { offset }, signal) : api.read(stream, { offset, "max-bytes": SCAN_BYTES }, signal);
    const page = await reading.catch(async (error) => {
      if (!hasCode(error, "RATE_LIMITED")) throw error;
      await new Promise((resolve) => setTimeout(resolve, RATE_LIMIT_WAIT_MS));
    });
    if (!page) continue;
    if (wantsPlaces && !isSmall && page.ephemeralBytes > 0) {
      smallUntil = page.nextOffset;
      continue;
    }
    yield page;
    if (page.isUpToDate || page.nextOffset >= stream.tail) return;
    offset = page.nextOffset;
  }
}
