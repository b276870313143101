// Who the user is, and the tokens that confine the page and the back end to that user's streams.
import { createHmac } from "node:crypto";

const TOKEN_SECONDS = 3600;

/** @typedef {{ url: string, secret: string }} Tailwater */

/**
 * Whether this can stand in a path and in a grant. With `*` or `/`, a name could reach other users' streams.
 * @param {unknown} name
 * @returns {name is string}
 */
export function isSafeName(name) {
  return typeof name === "string" && /^[\w-]{1,32}$/.test(name);
}

/**
 * A STAND-IN for sign-in, which believes any name that the page sends. Look up your own session here.
 * @param {import("node:http").IncomingMessage} request
 */
export function signedInUser(request) {
  const user = request.headers["x-stand-in-user"];
  return isSafeName(user) ? user : undefined;
}

/**
 * The page may read its chat and stop its answers. It cannot write.
 * @param {Tailwater} tailwater
 * @param {string} user
 */
export function pageToken(tailwater, user) {
  return sign(tailwater.secret, [
    { stream: `chat/${user}/**`, allow: ["read"] },
    { stream: `chat/${user}/answers/*`, allow: ["close"] },
  ]);
}

/**
 * @param {Tailwater} tailwater
 * @param {string} user
 * @returns {import("../streams.js").Chat}
 */
export function writableChat(tailwater, user) {
  const token = sign(tailwater.secret, [{ stream: `chat/${user}/**`, allow: ["read", "create", "append"] }]);
  return {
    url: `${tailwater.url}/v1/stream/chat/${user}`,
    headers: { Authorization: `Bearer ${token}` },
  };
}

/**
 * @param {string} secret
 * @param {{ stream: string, allow: string[] }[]} grants
 */
function sign(secret, grants) {
  const claims = { exp: Math.floor(Date.now() / 1000) + TOKEN_SECONDS, grants };
  const parts = [{ alg: "HS256", typ: "JWT" }, claims];
  const signed = parts.map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${signed}.${createHmac("sha256", secret).update(signed).digest("base64url")}`;
}
