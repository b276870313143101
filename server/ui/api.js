// The server's HTTP API.

import { ApiError, call, send } from "./http.js";
import { positionOf } from "./offsets.js";

/**
 * A JSON stream's durable messages are numbered from 0, and so are any other stream's durable bytes.
 * @typedef {"json" | "text" | "binary"} Format
 *
 * @typedef {object} Head
 * @property {string} path
 * @property {string} id Differs if the stream is deleted and created again.
 * @property {string} contentType
 * @property {Format} format
 * @property {string} mode
 * @property {string} start The first offset that retention has kept.
 * @property {string} tail
 * @property {number} end The number of the next message or byte.
 * @property {boolean} closed
 * @property {string} closeReason
 * @property {string} source The stream that it was forked from.
 * @property {string | null} ttl
 * @property {string | null} expiresAt
 * @property {string | null} idleClose
 *
 * @typedef {{ length: number, time: string | undefined }} Commit Ephemeral data has no time.
 * @typedef {object} Page
 * @property {Uint8Array<ArrayBuffer>} bytes On a JSON stream, an array of messages.
 * @property {string} firstOffset
 * @property {string} nextOffset
 * @property {number} first The number of its first durable message or byte.
 * @property {number} ephemeralBytes
 * @property {Commit[]} commits As many as were asked for.
 * @property {boolean} isUpToDate
 * @property {boolean} hasGap
 *
 * @typedef {Record<string, string | number>} Query
 * @typedef {{ path: string, content_type: string, durability: string, size: number, closed: boolean, close_reason: string | null }} Listed
 * @typedef {{ streams: Listed[], next: string | null }} Listing
 * @typedef {object} Subscription
 * @property {string} id
 * @property {string} type
 * @property {string | null} pattern
 * @property {{ url: string } | null} webhook
 * @property {string | null} wake_stream
 * @property {string} status
 * @property {string | null} holder
 * @property {string | null} last_error
 * @property {string | null} next_attempt_at
 * @typedef {{ path: string, acked_offset: string, tail_offset: string, has_pending: boolean }} Cursor
 */

const LINES_OF_JSON = /^application\/(x-)?(ndjson|jsonl|jsonlines)$/;
const OTHER_TEXT = /^text\/|^application\/(x-)?(xml|yaml|toml|javascript|sql|json-seq)$|\+(json|xml|yaml)$/;
const LISTING_WAIT_MS = 10_000;

/** @param {string} contentType */
const essenceOf = (contentType) => contentType.split(";")[0].trim().toLowerCase();

/** @param {string} contentType */
export const isLinesOfJson = (contentType) => LINES_OF_JSON.test(essenceOf(contentType));

/**
 * @param {string} contentType
 * @returns {Format}
 */
function formatOf(contentType) {
  if (essenceOf(contentType) === "application/json") return "json";
  return isLinesOfJson(contentType) || OTHER_TEXT.test(essenceOf(contentType)) ? "text" : "binary";
}

/** @param {string} path */
export const encodePath = (path) => path.split("/").map(encodeURIComponent).join("/");

/**
 * The browser would resolve some of these before the server could refuse them, and so reach another stream.
 * @param {string} path
 */
function faultOf(path) {
  if (path.startsWith("/")) return "a path has no leading slash: write chat/42, not /chat/42";
  if (path.endsWith("/")) return "a path has no trailing slash";
  if (path.includes("//")) return "a path has no doubled slash";
  return path.split("/").some((segment) => segment === "." || segment === "..") ? "a path has no . or .. segment" : "";
}

/** @param {string} path */
function addressOf(path) {
  if (faultOf(path)) throw new ApiError(400, "INVALID_PATH", faultOf(path));
  return `stream/${encodePath(path)}`;
}

/**
 * @param {string} address
 * @param {Query} query
 * @param {import("./http.js").Options} options
 */
function get(address, query, options) {
  return call(`${address}?${new URLSearchParams(Object.entries(query).map(([name, value]) => [name, String(value)]))}`, options);
}

/** @param {import("./http.js").Reply} reply */
const json = ({ bytes }) => JSON.parse(new TextDecoder().decode(bytes));

/** @param {string} token */
export async function checkToken(token) {
  if (!/^[!-~]+$/.test(token)) throw new Error("a token is printable ASCII, without spaces");
  await send("streams?limit=1", {}, token);
}

/**
 * @param {Query} query
 * @param {AbortSignal} signal
 * @returns {Promise<Listing>}
 */
export const list = (query, signal) => get("streams", query, { signal, waitMs: LISTING_WAIT_MS }).then(json);

/**
 * @param {string} prefix
 * @param {AbortSignal} signal
 * @returns {Promise<{ streams: number, bytes: number }>}
 */
export const usage = (prefix, signal) => get("usage", { prefix }, { signal }).then(json);

/**
 * @param {string} after
 * @param {AbortSignal} signal
 * @returns {Promise<{ subscriptions: Subscription[], next: string | null }>}
 */
export const subscriptions = (after, signal) =>
  get("stream/__ds/subscriptions", { after }, { signal, waitMs: LISTING_WAIT_MS }).then(json);

/**
 * @param {string} id
 * @param {string} from
 * @param {AbortSignal} signal
 * @returns {Promise<Subscription & { streams: Cursor[], streams_next: string | null }>}
 */
export const subscription = (id, from, signal) =>
  get(`stream/__ds/subscriptions/${encodeURIComponent(id)}`, { from }, { signal, waitMs: LISTING_WAIT_MS }).then(json);

/**
 * @param {string} path
 * @param {import("./http.js").Options} options
 * @returns {Promise<Head>}
 */
export async function head(path, options) {
  const { headers } = await call(addressOf(path), { ...options, method: "HEAD" }).catch(async (error) => {
    // Only a GET has a body that gives the cause.
    if (error instanceof ApiError && error.status !== 0) await get(addressOf(path), { offset: "now" }, options);
    throw error instanceof ApiError ? new ApiError(0, "", error.message) : error;
  });
  const [contentType, tail] = [headers.get("Content-Type") ?? "", headers.get("Stream-Next-Offset") ?? "-1"];
  // A browser gives a header's bytes as one character each.
  const reason = Uint8Array.from(headers.get("Stream-Close-Reason") ?? "", (byte) => byte.charCodeAt(0));
  return {
    path,
    id: headers.get("Stream-Id") ?? "",
    contentType,
    format: formatOf(contentType),
    mode: headers.get("Stream-Durability") ?? "durable",
    start: headers.get("Stream-Start-Offset") ?? "-1",
    tail,
    end: Number(headers.get("Stream-Next-Message") ?? positionOf(tail)),
    closed: headers.has("Stream-Closed"),
    closeReason: new TextDecoder().decode(reason),
    source: decodeURIComponent(headers.get("Stream-Fork-Source")?.slice("/v1/stream/".length) ?? ""),
    ttl: headers.get("Stream-TTL"),
    expiresAt: headers.get("Stream-Expires-At"),
    idleClose: headers.get("Stream-Idle-Close"),
  };
}

/**
 * @param {Head} stream
 * @param {Query} query
 * @param {AbortSignal} signal
 * @returns {Promise<Page>}
 */
export async function read(stream, query, signal) {
  const { headers, bytes } = await get(addressOf(stream.path), query, { signal });
  if (headers.get("Stream-Id") !== stream.id) throw new ApiError(412, "STREAM_REPLACED", "the stream has been replaced");
  const [firstOffset, nextOffset] = ["First", "Next"].map((end) => headers.get(`Stream-${end}-Offset`) ?? "-1");
  // Stored, each message has a comma after it. An array has one comma fewer, and two brackets.
  const stored = stream.format !== "json" ? bytes.length : bytes.length > 2 ? bytes.length - 1 : 0;
  const commits = (headers.get("Stream-Commit-Times")?.split(", ") ?? []).map((entry) => entry.split("="));
  return {
    bytes,
    firstOffset,
    nextOffset,
    first: Number(headers.get("Stream-First-Message") ?? positionOf(firstOffset)),
    ephemeralBytes: stored - (positionOf(nextOffset) - positionOf(firstOffset)),
    commits: commits.map(([length, time]) => ({ length: Number(length), time: time === "ephemeral" ? undefined : time })),
    isUpToDate: headers.has("Stream-Up-To-Date"),
    hasGap: headers.has("Stream-Gap"),
  };
}

/**
 * @param {string} path
 * @param {{ contentType: string, mode: string, ttl: string }} settings Empty ones are left to the server.
 * @returns {Promise<boolean>} Whether the stream is new.
 */
export async function create(path, { contentType, mode, ttl }) {
  const headers = { "Content-Type": contentType, "Stream-Durability": mode, "Stream-TTL": ttl };
  return (await call(addressOf(path), { method: "PUT", headers })).status === 201;
}

/**
 * Changes the stream that is shown, and never one that has since taken its path.
 * @param {Head} stream
 * @param {import("./http.js").Options} options
 */
async function change(stream, options) {
  await call(addressOf(stream.path), { ...options, headers: { ...options.headers, "Stream-If-Id": stream.id } });
}

/**
 * @param {Head} stream
 * @param {BodyInit} body
 * @param {string} mode Empty for the stream's own.
 */
export const append = (stream, body, mode) =>
  change(stream, { method: "POST", headers: { "Content-Type": stream.contentType, "Stream-Durability": mode }, body });

/**
 * @param {Head} stream
 * @param {string} reason May be empty.
 */
export function close(stream, reason) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(reason));
  return change(stream, { method: "POST", headers: { "Stream-Closed": "true", "Stream-Close-Reason": bytes } });
}

/** @param {Head} stream */
export const remove = (stream) => change(stream, { method: "DELETE" });
