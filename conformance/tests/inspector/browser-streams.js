// Browsing, showing and changing streams.
import assert from "node:assert/strict";
import { BINARY_TYPE, eventually, press, shows, streamAt, visit } from "./browser-kit.js";

const server = process.env.OPEN_URL;

export async function theListIsFilteredPagedAndWorkedByKeyboard(page) {
  const paths = Array.from({ length: 103 }, (_, index) => `many/${String(index).padStart(3, "0")}`);
  await Promise.all(paths.map((path) => streamAt(server, path).create()));
  await page.goto(`${server}/ui`);
  await page.keyboard.type("/many/");
  await shows(page, "#streams .path", paths.slice(0, 100));
  await press(page, "Next");
  await shows(page, "#streams .path", paths.slice(100));
  await press(page, "Previous");
  await shows(page, "#page", "Page 1");

  await page.keyboard.type("/");
  await page.fill("#filter", "many/10");
  await page.keyboard.press("ArrowDown");
  await shows(page, "a:focus .path", "many/100");
  await page.keyboard.press("ArrowDown");
  await page.keyboard.press("Enter");
  await shows(page, "#path", "many/101");
  await shows(page, "#state", "Live");
  await page.keyboard.type("a42");
  await page.keyboard.press("Control+Enter");
  await shows(page, "#log pre", ["42"]);
  await page.keyboard.press("Escape");
  await page.keyboard.press("p");
  await shows(page, "#state", "Paused");

  await page.fill("#filter", "many/none");
  await shows(page, "#list-empty", /No stream’s path/);
  assert.equal(await page.locator("dialog[open]").count(), 0, "an open server needs no token");
}

export async function jsonIsFormattedWithItsDigitsKept(page) {
  const stream = streamAt(server, "json");
  const nested = String.raw`{"id":9007199254740993,"in":{"price":1.10,"e":[]},"s":"a,]\"\\é\u00e9"}`;
  await stream.create(`[${[...Array(60).keys()]},${nested},[1E400, -0]]`, { "stream-ttl": "7200" });
  await visit(page, stream);
  const formatted = String.raw`{
  "id": 9007199254740993,
  "in": {
    "price": 1.10,
    "e": []
  },
  "s": "a,]\"\\é\u00e9"
}`;
  const numbers = [...Array(60).keys()].slice(-48).map(String);
  await shows(page, "#log pre", [...numbers, formatted, "[1E400, -0]"]);
  await page.selectOption("#view", "As sent");
  await shows(page, "#log pre", [...numbers, nested, "[1E400, -0]"]);
  const tail = (await stream.head()).headers.get("stream-next-offset");
  await shows(page, ".summary dd", ["application/json", "durable", `${Number(tail.split("_")[0])} B`, "after 2 hours idle", tail]);

  await stream.append(JSON.stringify({ long: "x".repeat(1 << 20) }));
  await shows(page, "#log li:last-child p", "Only the first 32 KiB are shown.");
}

export async function namesAndContentsStayText(page) {
  const markup = "<img src=x onerror=alert(1)>";
  const path = `odd/${markup}/50% + %2F?a=1#b/日本語 🌊\\"`;
  const stream = streamAt(server, path, `text/html; note="${markup}"`);
  await stream.create(`${markup}\r\n`);
  await page.goto(`${server}/ui/`);
  await page.fill("#filter", path.slice(0, -2));
  await shows(page, "#streams .path", [path]);
  await page.click("#streams a");
  await page.reload();
  await shows(page, "#path", path);
  await shows(page, "#log pre", [`${markup}\r\n`]);
  await press(page, "Delete…");
  await shows(page, "#confirm-path", path);
  assert.equal(await page.locator("img[src=x]").count(), 0);
  await press(page, "Delete stream");
  await shows(page, "#state", "Gone");
  assert.equal((await stream.head()).status, 404);
}

export async function onlyTheEndOfOtherDataIsRead(page) {
  const source = streamAt(server, "bytes/source", BINARY_TYPE);
  await source.create(Buffer.concat([Buffer.alloc(1 << 20), Buffer.from("\0\xff\r\nend", "latin1")]));
  await source.append("~", { "stream-durability": "ephemeral" });
  const fork = streamAt(server, "bytes/fork", BINARY_TYPE);
  await fork.create(undefined, { "stream-forked-from": "/v1/stream/bytes/source" });
  const starts = [];
  page.on("request", (request) => request.url().includes("live=sse") && starts.push(new URL(request.url()).searchParams.get("offset")));

  await visit(page, fork);
  await shows(page, "#log pre", /^000ff007 {2}00 [^]*\n000ffff7 {2}00 .* 00 ff 0d 0a 65 6e 64 {2}\|\.{13}end\|$/);
  await visit(page, source);
  await shows(page, "#log .note", ["Earlier data is not shown."]);
  await page.fill("#draft", "0g");
  await press(page, "Append");
  await shows(page, "#append .error", /^Hex is pairs/);
  const hiddenPixels = () => page.$eval("#log", (log) => log.scrollHeight - log.scrollTop - log.clientHeight);
  await eventually(async () => assert.ok((await hiddenPixels()) < 2, "the error has pushed the end out of view"));
  await page.fill("#draft", "00 C3a9");
  await press(page, "Append");
  await shows(page, "#log li:last-child pre", /^00100007 {2}00 c3 a9 +\|\.\.\.\|$/);
  assert.ok(starts.every((offset) => Number(offset.split("_")[0]) > 1_000_000), String(starts));

  // The place that is wanted has neither the first history token nor the last.
  await fork.append(Buffer.alloc(8192));
  const second = streamAt(server, "bytes/second", BINARY_TYPE);
  await second.create("own", { "stream-forked-from": "/v1/stream/bytes/fork" });
  await visit(page, second);
  await shows(page, "#log pre", /6f 77 6e +\|own\|$/);
}

export async function streamsAreCreatedClosedAndDeletedOnlyWhenConfirmed(page) {
  const stream = streamAt(server, "made/here");
  await page.goto(`${server}/ui/`);
  await page.keyboard.press("n");
  await page.fill("#create-path", "made/elsewhere/../here");
  await press(page, "Create");
  await shows(page, "#create-form .error", /INVALID_PATH/);
  assert.equal((await stream.head()).status, 404);
  await page.fill("#create-path", "made/here");
  await page.fill("#create-ttl", "600");
  await press(page, "Create");
  await shows(page, "#expires", "after 10 minutes idle");

  await page.fill("#draft", "{oops");
  await press(page, "Append");
  await shows(page, "#append .error", /INVALID_JSON/);
  assert.equal(await page.inputValue("#draft"), "{oops");
  await page.fill("#draft", '{"n":1.10}');
  await press(page, "Append");
  await shows(page, "#log pre", ['{"n": 1.10}']);
  assert.equal(String(await stream.read()), '[{"n":1.10}]');

  for (const name of ["Close…", "Delete…"]) {
    await press(page, name);
    await page.keyboard.press("Enter");
    await shows(page, "dialog", []);
  }
  const untouched = await stream.head();
  assert.deepEqual([untouched.status, untouched.headers.get("stream-closed")], [200, null]);
  await press(page, "Close…");
  await press(page, "Close stream");
  await shows(page, "#state", "Closed");
  assert.ok(await page.isDisabled("#draft"));
  await press(page, "Delete…");
  await press(page, "Delete stream");
  await shows(page, "#state", "Gone");
  assert.equal((await stream.head()).status, 404);
}

export async function itFollowsTheColourSchemeAndFitsAPhone(page) {
  const stream = streamAt(server, `narrow/${"x".repeat(200)}`);
  await stream.create(JSON.stringify("y".repeat(500)));
  await page.setViewportSize({ width: 375, height: 700 });
  await visit(page, stream);
  for (const [colorScheme, isLight] of Object.entries({ light: true, dark: false })) {
    await page.emulateMedia({ colorScheme });
    const red = () => page.evaluate(() => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]));
    await eventually(async () => assert.equal((await red()) > 128, isLight));
  }
  assert.ok(await page.evaluate(() => [document.documentElement, document.querySelector("main")].every((box) => box.scrollWidth <= box.clientWidth)));
}
