// A user's chat as it is kept in Tailwater. The page and the back end both read it with these functions.
//
//   chat/USER/turns         one message for each question
//   chat/USER/answers/ID    the AI SDK's chunks of one answer, closed when the answer ends

/** @typedef {{ url: string, headers?: Record<string, string> }} Chat The URL of `chat/USER`, and a credential for it. */
/** @typedef {{ id: string, question: string }} Turn */
/** @typedef {"finished" | "stopped" | "failed" | "interrupted"} Ending */
/** @typedef {{ text: string, ending?: Ending }} Answer Its text so far, and how it ended if it has. */

/** @type {(chat: Chat) => string} */
export const turnsUrl = (chat) => `${chat.url}/turns`;

/** @type {(chat: Chat, id: string) => string} */
export const answerUrl = (chat, id) => `${chat.url}/answers/${id}`;

/**
 * @param {Chat} chat
 * @param {Record<string, string>} query
 */
export async function readTurns(chat, query) {
  const page = await read(chat, turnsUrl(chat), query);
  /** @type {Turn[]} */
  const turns = page.status === 204 ? [] : await page.json();
  return {
    turns,
    hasOlder: turns.length > 0 && page.headers.get("Stream-First-Message") !== "0",
    firstOffset: page.headers.get("Stream-First-Offset") ?? "",
    nextOffset: page.headers.get("Stream-Next-Offset") ?? "",
  };
}

/**
 * @param {Chat} chat
 * @param {string} id
 * @returns {Promise<Answer>}
 */
export async function readAnswer(chat, id) {
  let text = "";
  const types = new Set();
  for (let offset = "-1"; ; ) {
    const page = await read(chat, answerUrl(chat, id), { offset });
    for (const chunk of /** @type {import("ai").UIMessageChunk[]} */ (await page.json())) {
      if (chunk.type === "text-delta") text += chunk.delta;
      types.add(chunk.type);
    }
    if (page.headers.has("Stream-Closed")) return { text, ending: endingOf(page.headers.get("Stream-Close-Reason"), types) };
    if (page.headers.has("Stream-Up-To-Date")) return { text };
    offset = page.headers.get("Stream-Next-Offset") ?? "";
  }
}

/**
 * @param {string | null} closeReason
 * @param {Set<string>} chunkTypes
 * @returns {Ending}
 */
function endingOf(closeReason, chunkTypes) {
  if (closeReason === "stopped") return "stopped";
  if (closeReason === "idle") return "interrupted";
  // The transport's own close has no reason, whether or not the model got to its end.
  return chunkTypes.has("finish") && !chunkTypes.has("error") ? "finished" : "failed";
}

/**
 * @param {Chat} chat
 * @param {string} url
 * @param {Record<string, string>} query
 */
async function read(chat, url, query) {
  return expectOk(await fetch(`${url}?${new URLSearchParams(query)}`, { headers: chat.headers }));
}

/** @param {Response} response */
export async function expectOk(response) {
  if (!response.ok) throw new Error(`${response.status} ${await response.text()}`);
  return response;
}
