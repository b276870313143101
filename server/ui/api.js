// The server's HTTP API, and the credential that goes with each request.

/**
 * @typedef {"json" | "text" | "binary"} Format
 * @typedef {{ path: string, content_type: string, durability: string, size: number, closed: boolean }} Listed
 * @typedef {{ streams: Listed[], next: string | null }} Page
 * @typedef {object} Head
 * @property {string} contentType
 * @property {Format} format
 * @property {string} mode
 * @property {string} start The first offset that retention has kept.
 * @property {string} tail
 * @property {boolean} closed
 * @property {string | null} ttl
 * @property {string | null} expiresAt
 * @typedef {{ method?: string, headers?: Record<string, string>, body?: BodyInit, signal?: AbortSignal }} Options
 */

/** Relative to the page, so that it holds under a gateway's prefix. */
const ROOT = new URL("../v1/", document.baseURI);
const TOKEN_KEY = `tailwater token for ${ROOT.pathname}`;

export class ApiError extends Error {
  /**
   * @param {number} status Zero if there was no answer, or it came within an event stream.
   * @param {string} code
   * @param {string} message
   */
  constructor(status, code, message) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** @returns {Storage | undefined} Nothing where the browser forbids it; a token then lasts until a reload. */
function storage() {
  try {
    return sessionStorage;
  } catch {
    return undefined;
  }
}

export const credential = {
  token: storage()?.getItem(TOKEN_KEY) ?? "",
  /** @type {(reason: string, isWrite: boolean) => void} Told of each 401. */
  onNeeded: () => {},

  /** @param {string} token Empty to forget it. */
  set(token) {
    this.token = token;
    if (token) storage()?.setItem(TOKEN_KEY, token);
    else storage()?.removeItem(TOKEN_KEY);
  },
};

/**
 * @param {string} address
 * @param {Options} options
 * @param {string} token
 */
async function send(address, options, token) {
  const headers = Object.entries({ ...options.headers, Authorization: token && `Bearer ${token}` });
  const request = new Request(new URL(address, ROOT), {
    ...options,
    headers: headers.filter(([, value]) => value),
    cache: "no-store",
  });
  const response = await fetch(request).catch(() => {
    options.signal?.throwIfAborted();
    const doubt = isWrite(options) ? ", so this may or may not have been done" : "";
    throw new ApiError(0, "", `the server did not answer${doubt}`);
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  throw new ApiError(response.status, error?.code ?? "", error?.message ?? `the answer was HTTP ${response.status}`);
}

/** @param {Options} options */
function isWrite({ method = "GET" }) {
  return method !== "GET" && method !== "HEAD";
}

/**
 * @param {string} address
 * @param {Options} options
 */
async function call(address, options) {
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

/** @param {string} path */
export function encodePath(path) {
  return path.split("/").map(encodeURIComponent).join("/");
}

/** @param {string} path */
function addressOf(path) {
  // The browser would resolve these before the server could refuse them, and so reach another stream.
  if (path.split("/").some((segment) => ["", ".", ".."].includes(segment))) {
    throw new ApiError(400, "INVALID_PATH", "a path cannot have an empty segment, or one that is . or ..");
  }
  return `stream/${encodePath(path)}`;
}

/** @param {string} token */
export async function checkToken(token) {
  if (!/^[!-~]+$/.test(token)) throw new Error("a token is printable ASCII, without spaces");
  await send("streams?limit=1", {}, token);
}

/**
 * @param {{ prefix: string, after: string, limit: string }} query
 * @param {AbortSignal} signal
 * @returns {Promise<Page>}
 */
export async function list(query, signal) {
  return (await call(`streams?${new URLSearchParams(query)}`, { signal })).json();
}

/**
 * @param {string} path
 * @param {Record<string, string>} query
 * @param {AbortSignal} signal
 */
export function read(path, query, signal) {
  return call(`${addressOf(path)}?${new URLSearchParams(query)}`, { signal });
}

/**
 * @param {string} path
 * @param {AbortSignal} signal
 * @returns {Promise<Head>}
 */
export async function head(path, signal) {
  const { headers } = await call(addressOf(path), { method: "HEAD", signal }).catch(async (error) => {
    // Only a GET has a body that gives the cause.
    await read(path, { offset: "now" }, signal);
    throw error;
  });
  const contentType = headers.get("Content-Type") ?? "";
  const essence = contentType.split(";")[0].trim().toLowerCase();
  return {
    contentType,
    format: essence === "application/json" ? "json" : essence.startsWith("text/") ? "text" : "binary",
    mode: headers.get("Stream-Durability") ?? "durable",
    start: headers.get("Stream-Start-Offset") ?? "-1",
    tail: headers.get("Stream-Next-Offset") ?? "-1",
    closed: headers.has("Stream-Closed"),
    ttl: headers.get("Stream-TTL"),
    expiresAt: headers.get("Stream-Expires-At"),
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
 * @param {string} path
 * @param {BodyInit} body
 * @param {{ contentType: string, mode: string }} settings
 */
export async function append(path, body, { contentType, mode }) {
  const headers = { "Content-Type": contentType, "Stream-Durability": mode };
  await call(addressOf(path), { method: "POST", headers, body });
}

/** @param {string} path */
export async function close(path) {
  await call(addressOf(path), { method: "POST", headers: { "Stream-Closed": "true" } });
}

/** @param {string} path */
export async function remove(path) {
  await call(addressOf(path), { method: "DELETE" });
}
