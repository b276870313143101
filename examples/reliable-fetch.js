// A `fetch` with which the stock JavaScript clients lose and repeat nothing when a node or a connection dies.
// Copy this file into your project, and call it once in the page and once in the back end:
//
//   globalThis.fetch = reliableFetch();
//
// It touches only requests for streams, and goes on trying until they are answered or aborted.

/** How many streams' producers are remembered. A stream that has dropped out gets a new one. */
const MAX_PRODUCERS = 1000;
const FIRST_PAUSE_MS = 100;
const LONGEST_PAUSE_MS = 2000;

/** @typedef {{ id: string, seq: number }} Producer */
/** @typedef {(url: URL, init: RequestInit) => Promise<Response>} Send */

/**
 * @param {typeof fetch} plainFetch
 * @returns {typeof fetch}
 */
export function reliableFetch(plainFetch = globalThis.fetch) {
  /** @type {Send} */
  const send = (url, init) => sendUntilAnswered(plainFetch, url, init);
  /** @type {Map<string, Producer>} */
  const producers = new Map();

  return async (input, init = {}) => {
    // The stock clients give a URL. A streamed body cannot be sent twice.
    if (input instanceof Request || init.body instanceof ReadableStream) return plainFetch(input, init);
    const url = new URL(input, globalThis.location?.href);
    if (!/\/v1\/stream\/(?!__ds\/)/.test(url.pathname)) return plainFetch(input, init);

    if (url.searchParams.get("live") === "sse") return follow(send, url, init);
    const headers = new Headers(init.headers);
    const isSafeToRepeat = headers.has("producer-id") || headers.has("idempotency-key");
    const isPlainAppend = init.method?.toUpperCase() === "POST" && init.body && !isSafeToRepeat;
    return isPlainAppend ? appendOnce(send, producers, url, init) : send(url, init);
  };
}

/**
 * Also waits for the whole of a page, since the stock clients do not ask again for one that was cut.
 * @param {typeof fetch} plainFetch
 * @param {URL} url
 * @param {RequestInit} init
 * @returns {Promise<Response>}
 */
async function sendUntilAnswered(plainFetch, url, init) {
  // Throws now for a request that could never be sent, which would otherwise pass for a network error.
  new Request(url, init);
  for (let pauseMs = FIRST_PAUSE_MS; ; pauseMs = Math.min(2 * pauseMs, LONGEST_PAUSE_MS)) {
    let askedMs = 0;
    try {
      const response = await plainFetch(url, init);
      if (!isEventStream(response)) await response.clone().arrayBuffer();
      if (response.status < 500 && response.status !== 429) return response;
      askedMs = 1000 * Number(response.headers.get("retry-after")) || 0;
    } catch {
      init.signal?.throwIfAborted();
    }
    await pause(askedMs + pauseMs * Math.random());
  }
}

/**
 * The stock clients repeat an append whose answer was lost. With producer headers, it is stored once all the same.
 * @param {Send} send
 * @param {Map<string, Producer>} producers Those with no append under way, by stream.
 * @param {URL} url
 * @param {RequestInit} init
 * @returns {Promise<Response>}
 */
async function appendOnce(send, producers, url, init) {
  const stream = url.origin + url.pathname;
  const { id, seq } = producers.get(stream) ?? { id: newProducerId(), seq: 0 };
  producers.delete(stream);
  const headers = new Headers(init.headers);
  headers.set("producer-id", id);
  headers.set("producer-epoch", "0");
  headers.set("producer-seq", String(seq));

  const response = await send(url, { ...init, headers });
  // The stream was created again, or has forgotten the producer.
  if (seq > 0 && response.headers.has("producer-expected-seq")) return appendOnce(send, producers, url, init);
  // It was stored, its answer was lost, and then someone closed the stream.
  if (response.status === 409 && response.headers.get("producer-seq") === String(seq)) {
    return new Response(null, { status: 204, headers: { "stream-next-offset": response.headers.get("stream-next-offset") ?? "" } });
  }
  // After anything but success, it is not certain which seq is next.
  if (response.ok && !response.headers.has("stream-closed")) producers.set(stream, { id, seq: seq + 1 });
  if (producers.size > MAX_PRODUCERS) producers.delete(producers.keys().next().value ?? "");
  return response;
}

/**
 * Joins as many SSE responses as it takes into one, which ends when the stream is closed or the server refuses.
 * @param {Send} send
 * @param {URL} url
 * @param {RequestInit} init
 * @returns {Promise<Response>}
 */
async function follow(send, url, init) {
  const cancelled = new AbortController();
  const signal = init.signal ? AbortSignal.any([init.signal, cancelled.signal]) : cancelled.signal;
  const first = await send(url, { ...init, signal });
  if (!isEventStream(first)) return first;

  const headers = new Headers(init.headers);

  async function* resumed() {
    for (let response = first; isEventStream(response); response = await send(url, { ...init, headers, signal })) {
      // Data waits for the control event that gives its offset. If none comes, it is read again.
      let held = "";
      for await (const event of events(response)) {
        held += event;
        const lines = event.split("\n");
        if (lines.includes("event: data")) continue;
        yield new TextEncoder().encode(held);
        held = "";
        const control = JSON.parse(lines.find((line) => line.startsWith("data:"))?.slice("data:".length) ?? "{}");
        if (control.streamClosed || !control.streamNextOffset) return;
        headers.delete("last-event-id");
        for (const start of ["last", "from-message", "since"]) url.searchParams.delete(start);
        url.searchParams.set("offset", control.streamNextOffset);
      }
      await pause(FIRST_PAUSE_MS * Math.random());
    }
  }

  const pieces = resumed();
  const body = new ReadableStream({
    async pull(controller) {
      const { done, value } = await pieces.next();
      if (done) controller.close();
      else controller.enqueue(value);
    },
    cancel: (reason) => cancelled.abort(reason),
  });
  return new Response(body, first);
}

/**
 * The whole events of one response, until it ends or is cut.
 * @param {Response} response
 * @returns {AsyncGenerator<string>}
 */
async function* events(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const piece = await reader?.read().catch(() => undefined);
    if (!piece || piece.done) return;
    const blocks = (unfinished + piece.value).split("\n\n");
    unfinished = blocks.pop() ?? "";
    for (const block of blocks) yield `${block}\n\n`;
  }
}

/** @param {Response} response */
function isEventStream(response) {
  return response.ok && response.headers.get("content-type") === "text/event-stream";
}

/** Not `crypto.randomUUID`, which a page without TLS does not have. */
function newProducerId() {
  return `fetch-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
}

/** @param {number} ms */
function pause(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}
