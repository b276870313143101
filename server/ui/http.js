// Requests to the server: the credential that goes with each, its time limit, and how it can fail.

import * as session from "./session.js";

/**
 * @typedef {{ method?: string, headers?: Record<string, string>, body?: BodyInit, signal?: AbortSignal, waitMs?: number }} Options
 * @typedef {{ status: number, headers: Headers, bytes: Uint8Array<ArrayBuffer> }} Reply
 */

/** Relative to the page, so that it holds under a gateway's prefix. */
export const ROOT = new URL("../v1/", document.baseURI);
const WAIT_MS = 30_000;
const RATE_LIMIT_MEMORY_MS = 60_000;

let limitedAt = -Infinity;
/** Whether the server has lately refused a request for its rate. */
export const isRateLimited = () => performance.now() - limitedAt < RATE_LIMIT_MEMORY_MS;

export class ApiError extends Error {
  /**
   * @param {number} status Zero if there was no answer.
   * @param {string} code
   * @param {string} message
   */
  constructor(status, code, message) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/**
 * @param {unknown} error
 * @param {string[]} codes
 */
export const hasCode = (error, ...codes) => error instanceof ApiError && codes.includes(error.code);

/**
 * Whether the same request may succeed later.
 * @param {unknown} error
 */
export const isPassing = (error) => error instanceof ApiError && (error.status === 0 || error.status === 429 || error.status >= 500);

export const credential = {
  token: session.recall("token"),
  /** @type {(reason: string, isWrite: boolean) => void} Told of each 401. */
  onNeeded: () => {},

  /** @param {string} token Empty to forget it. */
  set(token) {
    this.token = token;
    session.remember("token", token);
  },
};

/** @param {Options} options */
const isWrite = ({ method = "GET" }) => method !== "GET" && method !== "HEAD";

/**
 * @param {string} address
 * @param {Options} options
 * @param {string} token
 * @returns {Promise<Reply>}
 */
export async function send(address, options, token) {
  const headers = Object.entries({ ...options.headers, Authorization: token && `Bearer ${token}` });
  const timeout = AbortSignal.timeout(options.waitMs ?? WAIT_MS);
  const request = new Request(new URL(address, ROOT), {
    ...options,
    headers: headers.filter(([, value]) => value),
    cache: "no-store",
    signal: AbortSignal.any([timeout, options.signal ?? timeout]),
  });
  const noAnswer = () => {
    options.signal?.throwIfAborted();
    throw new ApiError(0, "", `the server did not answer${isWrite(options) ? ", so this may or may not have been done" : ""}`);
  };
  const response = await fetch(request).catch(noAnswer);
  if (response.status === 429) limitedAt = performance.now();
  if (!response.ok) {
    const error = (await response.json().catch(() => null))?.error;
    options.signal?.throwIfAborted();
    throw new ApiError(response.status, error?.code ?? "", error?.message ?? `the answer was HTTP ${response.status}`);
  }
  const bytes = new Uint8Array(await response.arrayBuffer().catch(noAnswer));
  options.signal?.throwIfAborted();
  return { status: response.status, headers: response.headers, bytes };
}

/**
 * @param {string} address
 * @param {Options} options
 */
export async function call(address, options) {
  const { token } = credential;
  try {
    return await send(address, options, token);
  } catch (error) {
    // A HEAD has no reason to show, and a late refusal of an earlier token says nothing about this one.
    if (error instanceof ApiError && error.status === 401 && options.method !== "HEAD" && token === credential.token) {
      credential.onNeeded(error.message, isWrite(options));
    }
    throw error;
  }
}
