// The back end's routes. It keeps nothing between requests, so any number of copies can run, and restart.
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { build } from "esbuild";
import { answerUrl } from "../streams.js";
import { isSafeName, pageToken, signedInUser, writableChat } from "./access.js";
import { ask, createChat } from "./answering.js";

const MAX_BODY_BYTES = 64 * 1024;

/** @typedef {{ model: import("ai").LanguageModel, tailwater: import("./access.js").Tailwater, port: number }} Settings */
/** @typedef {{ status: number, headers?: Record<string, string>, body?: string }} Reply */

/**
 * Listens on loopback only, since the sign-in is a stand-in.
 * @param {Settings} settings
 * @returns {Promise<string>} The chat's URL.
 */
export async function serveChat(settings) {
  const files = await pageFiles(settings.tailwater.url);
  const server = createServer(async (request, response) => {
    const path = request.url?.split("?")[0] ?? "";
    /** @type {Reply} */
    const reply = files.get(path) ?? (await api(settings, request, path).catch(internalError));
    response.writeHead(reply.status, { "Cache-Control": "no-store", ...reply.headers }).end(reply.body);
  });
  await once(server.listen(settings.port, "127.0.0.1"), "listening");
  return `http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (server.address()).port}`;
}

/**
 * @param {Settings} settings
 * @param {import("node:http").IncomingMessage} request
 * @param {string} path
 * @returns {Promise<Reply>}
 */
async function api({ model, tailwater }, request, path) {
  if (!path.startsWith("/api/")) return { status: 404 };
  const user = signedInUser(request);
  if (!user) return { status: 401, body: "Sign in with a name of up to 32 letters, digits, - and _." };
  const chat = writableChat(tailwater, user);
  const route = `${request.method} ${path}`;

  if (route === "POST /api/session") {
    await createChat(chat);
    const modelName = typeof model === "string" ? model : model.modelId;
    return { status: 200, body: JSON.stringify({ url: chat.url, token: pageToken(tailwater, user), modelName }) };
  }

  // The transport's `sendMessages`. It goes on to read the stream that Location names.
  if (route === "POST /api/chat") {
    if (!(Number(request.headers["content-length"]) <= MAX_BODY_BYTES)) return { status: 413, body: "The message is too long." };
    const turn = turnIn(await json(request).catch(() => undefined));
    if (!turn) return { status: 400, body: "The message needs an id and some text." };
    await ask(model, chat, turn);
    return { status: 201, headers: { Location: answerUrl(chat, turn.id) } };
  }

  // The transport's `reconnectToStream`.
  const id = route.match(/^GET \/api\/chat\/(.+)\/stream$/)?.[1];
  return isSafeName(id) ? { status: 200, headers: { Location: answerUrl(chat, id) } } : { status: 404 };
}

/**
 * Takes only the newest message. The earlier ones are read from Tailwater, where the page cannot change them.
 * @param {any} body
 * @returns {import("../streams.js").Turn | undefined}
 */
function turnIn(body) {
  const message = Array.isArray(body?.messages) ? body.messages.at(-1) : undefined;
  const question = message?.parts?.[0]?.text;
  return isSafeName(message?.id) && typeof question === "string" && question.trim() ? { id: message.id, question } : undefined;
}

/** @param {unknown} error */
function internalError(error) {
  console.error(error);
  return { status: 500, body: "The back end failed. Its log says why." };
}

/**
 * @param {string} tailwaterUrl
 * @returns {Promise<Map<string, Reply>>}
 */
async function pageFiles(tailwaterUrl) {
  const page = join(import.meta.dirname, "../page");
  const bundle = await build({ entryPoints: [join(page, "main.js")], bundle: true, format: "esm", minify: true, write: false });
  const policy = `default-src 'self'; img-src data:; connect-src 'self' ${new URL(tailwaterUrl).origin}`;
  /** @type {(type: string, body: string) => Reply} */
  const file = (type, body) => ({
    status: 200,
    headers: { "Content-Type": `${type}; charset=utf-8`, "Content-Security-Policy": policy },
    body,
  });
  return new Map([
    ["/", file("text/html", await readFile(join(page, "index.html"), "utf8"))],
    ["/style.css", file("text/css", await readFile(join(page, "style.css"), "utf8"))],
    ["/main.js", file("text/javascript", bundle.outputFiles[0].text)],
  ]);
}
