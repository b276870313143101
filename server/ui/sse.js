// Reads the server's events from a fetch. EventSource could send a token only in the URL.

/** How long events may keep the page from handling input. */
const TURN_MS = 10;

/**
 * Each event's name and data. In base64 the data is always one line.
 * @param {ReadableStream<Uint8Array>} body
 * @returns {AsyncGenerator<{ name: string, data: string }>}
 */
export async function* events(body) {
  const [reader, decoder] = [body.getReader(), new TextDecoder()];
  let [line, name, data, turnBegan] = ["", "", "", performance.now()];
  try {
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const pieces = decoder.decode(chunk.value, { stream: true }).split("\n");
      line += pieces[0];
      for (const next of pieces.slice(1)) {
        if (line.startsWith("event:")) name = line.slice("event:".length).trim();
        else if (line.startsWith("data:")) data += line.slice("data:".length);
        else if (line === "" && name) {
          yield { name, data };
          name = data = "";
        }
        line = next;
      }
      if (performance.now() - turnBegan > TURN_MS) {
        await nextTurn();
        turnBegan = performance.now();
      }
    }
  } finally {
    // It fails only if the body has, which the read has reported.
    reader.cancel().catch(() => {});
  }
}

/** Not a timer, which a background tab would hold for a second or more. */
function nextTurn() {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => {
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}

/** @param {string} base64 */
export function decodeBase64(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}
