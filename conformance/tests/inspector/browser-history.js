// Getting about in a long stream: scrolling back, jumping, searching, opening and downloading.
import assert from "node:assert/strict";
import { BINARY_TYPE, download, EPHEMERAL, eventually, hold, press, range, scrollBackUntil, shows, streamAt, submit, topRow, visit } from "./browser-kit.js";

const server = process.env.OPEN_URL;
const MESSAGES = 5000;

async function longStream(path, special = {}) {
  const stream = streamAt(server, path);
  await stream.create(`[${range(0, MESSAGES).map((n) => special[n] ?? `{"n":${n}}`)}]`);
  return stream;
}

export async function aLongStreamIsNumberedAndScrollsBackToItsStart(page) {
  await visit(page, await longStream("long/scroll"));
  await shows(page, "#total", "5,000 messages");
  await shows(page, ".message:last-child :is(.number, pre)", ["#4999", '{"n": 4999}']);
  await shows(page, "#above", /comes before message 4,9\d\d/);

  await submit(page, "#place", "800");
  await eventually(async () => assert.equal(await topRow(page), "#800"));
  await shows(page, "#state", "Not following");
  const seen = new Set();
  await scrollBackUntil(page, async () => {
    const rows = await page.$$eval(".message", (rows) => rows.map((row) => [row.children[0].textContent, row.children[1].textContent]));
    const first = Number(rows[0][0].slice(1));
    assert.deepEqual(rows, range(first, first + rows.length).map((n) => [`#${n}`, `{"n": ${n}}`]));
    assert.ok(rows.length <= 700, `${rows.length} rows`);
    rows.forEach(([number]) => seen.add(number));
    return first === 0;
  });
  assert.ok(range(0, 800).every((n) => seen.has(`#${n}`)));
  await shows(page, "#above", "Start of the stream.");
  await shows(page, "#newer", /^4,\d\d\d messages after these$/);
  await press(page, "Latest");
  await shows(page, ".message:last-child .number", "#4999");
  await shows(page, "#state", "Live");
  await press(page, "Start");
  await eventually(async () => assert.equal(await topRow(page), "#0"));
  await submit(page, "#place", "5,001");
  await shows(page, "#tools-error", /next message will be number 5000/);
}

export async function commitTimesAreShownAndCanBeGoneTo(page) {
  const stream = streamAt(server, "long/times");
  await stream.create();
  const bounds = [];
  for (const part of range(0, 3)) {
    bounds.push(Date.now());
    await stream.append(JSON.stringify(range(100 * part, 100 * part + 100)));
    await stream.append('"typing"', EPHEMERAL);
  }
  bounds.push(Date.now());
  await visit(page, stream);
  await shows(page, ".message:last-child :is(.number, pre, .facts)", ["", '"typing"', "ephemeral · 8 B"]);

  await submit(page, "#place", "100");
  await shows(page, ".target pre", "100");
  const committed = (await page.getAttribute(".target .facts", "title")).replace("Committed ", "");
  assert.ok(bounds[1] <= Date.parse(committed) && Date.parse(committed) <= bounds[2], committed);
  // The browser is in India, five and a half hours ahead.
  const clock = new Date(Date.parse(committed) + 330 * 60_000).toISOString().slice(0, -1);
  await shows(page, ".target .facts", new RegExp(`${clock.slice(11)} · 3 B$`));
  for (const typed of [clock.replace("T", " "), committed]) {
    await press(page, "Start");
    await shows(page, ".target", []);
    await submit(page, "#place", typed);
    await shows(page, ".target .number", "#100");
  }
  for (const [typed, error] of Object.entries({ "01/02/2030": /^Give a number, or a time/, "2999-01-01": /nothing there/, "2030-02-30": /^Give/ })) {
    await submit(page, "#place", typed);
    await shows(page, "#tools-error", error);
  }
}

export async function theWholeStreamIsSearchedWithProgress(page) {
  const padding = JSON.stringify("x".repeat(700_000));
  const stream = await longStream("long/search", { 7: '"Café (1)"', 1000: padding, 2000: padding, 4000: String.raw`"CAF\u00c9 (2)"` });
  await stream.append('"no match"', EPHEMERAL);
  await stream.append('"café (3)"', EPHEMERAL);
  await stream.append('"café (4)"');
  await visit(page, stream);

  const secondPage = await hold(page, (request) => /offset=0.*max-bytes=1048576/.test(request.url()));
  await submit(page, "#wanted", "café (");
  await secondPage.reached;
  await shows(page, "#task-status", "Searching…");
  await shows(page, "#hits .hint", ["#7"]);
  const progress = await page.$eval("#progress", (bar) => bar.value);
  assert.ok(progress > 0.4 && progress < 0.6, String(progress));
  secondPage.release();
  await shows(page, "#task-status", "4 hits in the whole stream.");
  await shows(page, "#hits .hint", ["#7", "#4000", "ephemeral", "#5000"]);
  for (const [index, text] of ['"Café (1)"', String.raw`"CAF\u00c9 (2)"`, '"café (3)"', '"café (4)"'].entries()) {
    await page.locator("#hits button").nth(index).click();
    await shows(page, ".target pre", text);
  }

  await submit(page, "#wanted", '"n":1');
  await shows(page, "#task-status", "100 hits so far.");
  await press(page, "Next hits");
  await shows(page, "#task-status", "200 hits so far.");
  await shows(page, "#hits .hint", "#189");
}

export async function textIsScrolledSearchedAndDownloadedAsItWasSent(page) {
  const stream = streamAt(server, "long/text", "text/plain");
  // Pages are cut at fixed sizes, and so in the middle of these characters. The needle lies across the search's first cut.
  const early = range(0, 3000).map((n) => `🌊 line ${n} 🌊\n`).join("");
  const text = `${early}${"-".repeat((1 << 20) - Buffer.byteLength(early) - 3)}Needle\n${early}`;
  await stream.create(text);
  await visit(page, stream);
  await scrollBackUntil(page, async () => {
    const shown = await page.textContent("#rows");
    assert.ok(text.endsWith(shown));
    return shown.length > early.length;
  });
  await submit(page, "#wanted", "needle");
  await shows(page, "#task-status", "1 hit in the whole stream.");
  await shows(page, "#hits .hint", ["byte 1,048,573"]);
  await page.click("#hits button");
  await shows(page, "#rows mark", "Needle");
  assert.deepEqual(await download(page, "Download"), ["long-text.txt", text]);
}

export async function aLargeMessageOpensWholeAndTheStreamDownloads(page) {
  const stream = streamAt(server, "long/large");
  const large = `{"id":9007199254740993,"long":"${"x".repeat(1 << 20)}","end":1.10}`;
  await stream.create(`[1.10,${large},${large},"last"]`);
  await visit(page, stream);
  await submit(page, "#place", "1");
  await shows(page, ".target p", /^Only the first 4 KiB are shown/);
  await page.click(".target button");
  await shows(page, "#message-title", "Message #1, 1 MiB");
  assert.equal((await page.textContent("#message-body")).replace(/\s/g, ""), large);
  assert.deepEqual(await download(page, "Download message"), ["message-1.json", large]);
  await press(page, "Done");
  assert.deepEqual(await download(page, "Download"), ["long-large.json", `[1.10,${large},${large},"last"]`]);
}

export async function onlyTheEndOfOtherDataIsReadAndNoOffsetIsMadeUp(page) {
  const source = streamAt(server, "bytes/source", BINARY_TYPE);
  await source.create(Buffer.concat([Buffer.alloc(1 << 20), Buffer.from("\0\xff\r\nend", "latin1")]));
  const fork = streamAt(server, "bytes/fork", BINARY_TYPE);
  await fork.create(undefined, { "stream-forked-from": "/v1/stream/bytes/source" });
  await fork.append(Buffer.alloc(16));
  const second = streamAt(server, "bytes/second", BINARY_TYPE);
  await second.create("own", { "stream-forked-from": "/v1/stream/bytes/fork" });
  const [given, sent] = [new Set(), []];
  page.on("response", (response) => Object.values(response.headers()).forEach((value) => given.add(value)));
  page.on("request", (request) => sent.push(...(request.url().match(/\d{16}_\w+/g) ?? [])));

  await visit(page, second);
  await shows(page, "#log pre", /^000ff01a {2}00 [^]*\.end\.[^]* 6f 77 6e {2}\|\.{13}own\|$/);
  await scrollBackUntil(page, async () => (await page.textContent("#rows")).startsWith("000fe01a"));
  await submit(page, "#wanted", "ff 0d");
  await shows(page, "#hits .hint", ["byte 1,048,577"]);
  await visit(page, source);
  await page.fill("#draft", "0g");
  await press(page, "Append");
  await shows(page, "#append .error", /^Hex is pairs/);
  const hiddenPixels = () => page.$eval("#log", (log) => log.scrollHeight - log.scrollTop - log.clientHeight);
  await eventually(async () => assert.ok((await hiddenPixels()) < 2, "the error has pushed the end out of view"));
  await page.fill("#draft", "00 C3a9");
  await press(page, "Append");
  await shows(page, ".message:last-child pre", /^00100007 {2}00 c3 a9 +\|\.\.\.\|$/);
  assert.ok(sent.length > 0);
  assert.deepEqual(sent.filter((offset) => !given.has(offset)), []);
}
