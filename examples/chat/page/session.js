// Gets the user's token, and has every request for their streams carry it.
import { reliableFetch } from "../../reliable-fetch.js";
import { expectOk } from "../streams.js";

/** @typedef {{ url: string, token: string, modelName: string }} Session */

/**
 * The transport reads streams with the global `fetch` and no headers, so the token is added there.
 * @param {Record<string, string>} signInHeaders
 * @returns {Promise<Session>}
 */
export async function openSession(signInHeaders) {
  const plainFetch = globalThis.fetch;
  /** @type {() => Promise<Session>} */
  const newSession = async () => (await expectOk(await plainFetch("/api/session", { method: "POST", headers: signInHeaders }))).json();
  let session = await newSession();

  globalThis.fetch = reliableFetch(async (url, init) => {
    if (!String(url).startsWith(`${session.url}/`)) return plainFetch(url, init);
    const send = () => {
      const headers = new Headers(init?.headers);
      headers.set("Authorization", `Bearer ${session.token}`);
      // A browser's cache would make a second tab's long-poll wait for the first tab's.
      return plainFetch(url, { ...init, headers, cache: "no-store" });
    };
    const response = await send();
    if (response.status !== 401) return response;
    // The token has expired.
    session = await newSession();
    return send();
  });
  return session;
}
