// Following streams, through two nodes in turn.
import assert from "node:assert/strict";
import { EPHEMERAL, eventually, press, range, scrollBackUntil, shows, startGateway, streamAt, submit, topRow, visit } from "./browser-kit.js";

const server = process.env.OPEN_URL;

/** Fills the stream's window until an ephemeral message has dropped out of it. */
function outlive(stream, message) {
  return eventually(async () => {
    await stream.append(JSON.stringify("filler".repeat(100)), EPHEMERAL);
    assert.doesNotMatch(String(await stream.read()), message);
  });
}

export async function aPauseHoldsTheViewAndLosesNothing(page) {
  const stream = streamAt(server, "live/pause");
  await stream.create("0");
  await visit(page, stream);
  await stream.append("1", EPHEMERAL);
  await shows(page, ".message:last-child", "1ephemeral · 1 B");
  await press(page, "Pause");
  await stream.append("[2,3]");
  await shows(page, "#newer", "2 messages after these");
  await shows(page, "#log pre", ["0", "1"]);
  await eventually(async () => assert.match(await page.getAttribute("#plot", "d"), /v-48/));
  await stream.append("4", { "stream-closed": "true" });
  await shows(page, "#state", "Closed");
  await press(page, "Resume");
  await shows(page, "#log :is(pre, #below)", ["0", "1", "2", "3", "4", "The stream is closed."]);
  await shows(page, "#log .number:not(:empty)", ["#0", "#1", "#2", "#3"]);
}

export async function tokensFlowAsTextAndAPauseLosesNone(page) {
  const stream = streamAt(server, "live/tokens", "text/plain");
  const tokens = range(0, 306).map((n) => `t${n} `);
  await stream.create();
  await visit(page, stream);
  for (const n of range(0, 6)) {
    await stream.append(tokens[n]);
    await shows(page, "#rows", tokens.slice(0, n + 1).join(""));
  }
  const lines = await page.$$eval("#rows > *", (pieces) => pieces.map((piece) => piece.getBoundingClientRect().top));
  assert.equal(new Set(lines).size, 1);
  assert.match(await page.getAttribute("#rows > :last-child", "title"), /^From byte 15, committed at \d/);

  await press(page, "Pause");
  // Ten seconds' worth, at 30 a second.
  for (const [index, token] of tokens.slice(6).entries()) await stream.append(token, index % 10 === 0 ? EPHEMERAL : {});
  await shows(page, "#tail", await stream.tail());
  await shows(page, "#rows", tokens.slice(0, 6).join(""));
  await press(page, "Resume");
  await shows(page, "#rows", tokens.join(""));
}

export async function whatIsScrolledToStaysPut(page) {
  const stream = streamAt(server, "live/put");
  await stream.create(JSON.stringify(range(0, 200)));
  await visit(page, stream);
  await page.hover("#log");
  await page.mouse.wheel(0, -300);
  await eventually(async () => assert.ok(await page.$eval("#log", (log) => log.scrollHeight - log.scrollTop - log.clientHeight > 295)));
  const place = await topRow(page);
  await stream.append(JSON.stringify(range(200, 210)));
  await shows(page, ".message:last-child .number", "#209");
  assert.equal(await topRow(page), place);
  // Far more than the page keeps.
  await stream.append(JSON.stringify(range(210, 5000)));
  await shows(page, "#state", "Not following");
  assert.equal(await topRow(page), place);

  await submit(page, "#place", "4998");
  await shows(page, ".target .number", "#4998");
  await eventually(async () => assert.ok((await page.locator(".message").count()) > 50));
  const nearTheEnd = await topRow(page);
  await stream.append(JSON.stringify(range(5000, 5040)));
  await shows(page, ".message:last-child .number", "#5039");
  assert.equal(await topRow(page), nearTheEnd);
  await page.$eval("#log", (log) => (log.scrollTop = log.scrollHeight));
  await stream.append(JSON.stringify(range(5040, 5080)));
  await eventually(async () => assert.ok(Number((await topRow(page)).slice(1)) > 5060));

  const text = streamAt(server, "live/put-text", "text/plain");
  await text.create(range(0, 200).join("\n"));
  await visit(page, text);
  await page.$eval("#log", (log) => (log.scrollTop = 1000));
  await text.append("\nmore".repeat(100));
  await shows(page, "#rows", /more$/);
  assert.equal(await page.$eval("#log", (log) => log.scrollTop), 1000);
}

export async function aLongPauseSaysWhatItPassedAndAllCanBeReached(page) {
  const stream = streamAt(server, "live/long-pause");
  await stream.create();
  await visit(page, stream);
  await press(page, "Pause");
  await stream.append(JSON.stringify(range(0, 590)));
  await stream.append('"typing"', EPHEMERAL);
  await stream.append(JSON.stringify(range(590, 700)));
  await shows(page, "#newer", "700 messages after these");
  await press(page, "Resume");
  await shows(page, ".message:last-child .number", "#699");
  await shows(page, "#log .warning", /^Skipped ahead/);
  await scrollBackUntil(page, async () => (await page.locator("#log .warning").count()) === 2);
  await shows(page, "#log .warning", /leaves out the ephemeral messages/);
  await submit(page, "#place", "589");
  await shows(page, ".target + .message pre", '"typing"');
}

export async function anEphemeralStreamOpensAtItsEndAndAnExpiredHitIsNotShownAsAnother(page) {
  const stream = streamAt(server, "live/ephemeral");
  await stream.create(JSON.stringify(range(0, 5000)), EPHEMERAL);
  await visit(page, stream);
  await shows(page, "#log pre", range(4950, 5000).map(String));

  const brief = streamAt(server, "brief/hit");
  await brief.create('"needle"', EPHEMERAL);
  await visit(page, brief);
  await submit(page, "#wanted", "needle");
  await shows(page, "#hits .hint", ["ephemeral"]);
  await outlive(brief, /needle/);
  await page.click("#hits button");
  await shows(page, "#tools-error", /has expired/);
}

export async function splitCharactersAreJoinedAndADeletionIsShown(page) {
  const stream = streamAt(server, "live/text", "text/plain");
  const bytes = Buffer.from("a🌊b");
  await stream.create(bytes.subarray(0, 2));
  await visit(page, stream);
  await stream.append(bytes.subarray(2, 3));
  await shows(page, "#size", "3 B");
  await stream.append(bytes.subarray(3));
  await shows(page, "#rows", "a🌊b");

  await stream.remove();
  await shows(page, "#state", "Gone");
  await shows(page, "#rows", "a🌊b");
}

export async function underAGatewayItResumesAfterAnOutageAndShowsTheGap(page) {
  const gateway = await startGateway(server);
  const stream = streamAt(server, "brief/gap");
  await stream.create('"before"');
  await page.goto(`${gateway.url}/ui#/brief/gap`);
  await shows(page, "#log pre", ['"before"']);

  gateway.takeDown();
  await shows(page, "#state", "Reconnecting");
  await stream.append('"lost"', EPHEMERAL);
  await outlive(stream, /lost/);
  await stream.append('"after"');
  gateway.isDown = false;
  await shows(page, ".message:last-child pre", '"after"');
  await shows(page, "#log .warning", /^Gap/);
  await shows(page, "#state", "Live");
  const messages = await page.locator("#log pre").allTextContents();
  assert.deepEqual(messages.filter((text) => !text.includes("filler")), ['"before"', '"after"']);
}

export async function aTrimDuringAPauseIsToldOf(page) {
  const stream = streamAt(server, "live/trim");
  await stream.create("0");
  await visit(page, stream);
  await press(page, "Pause");
  await stream.append("1");
  await stream.append("2", { "stream-trim-before": "now" });
  await shows(page, "#above", "Some of this has since been trimmed.");
  await press(page, "Resume");
  await shows(page, "#log :is(.note, .number)", ["Earlier data has been trimmed.", "Gap: data was trimmed before this page had read it.", "#2"]);
}

export async function aFastStreamFillsNeitherThePageNorMemory(page) {
  const stream = streamAt(server, "live/fast");
  await stream.create();
  await visit(page, stream);
  const devtools = await page.context().newCDPSession(page);
  async function memory() {
    await devtools.send("HeapProfiler.collectGarbage");
    const { usedSize, backingStorageSize = 0 } = await devtools.send("Runtime.getHeapUsage");
    return usedSize + backingStorageSize;
  }
  const batch = JSON.stringify(range(0, 5000).map((n) => ({ n, padding: "x".repeat(180) })));
  const before = await memory();

  /** Sends 8 MB, then waits until the page has been told of the tail. */
  async function flood() {
    for (let round = 0; round < 8; round++) await stream.append(batch);
    await shows(page, "#tail", await stream.tail());
    assert.ok((await page.locator(".message").count()) <= 700);
    // The page may still be reading, and what is on its way counts too.
    await eventually(async () => {
      const growth = (await memory()) - before;
      assert.ok(growth < 4e6, `the heap grew by ${growth} bytes`);
    });
  }
  await flood();
  await shows(page, ".message:last-child .number", "#39999");
  await press(page, "Pause");
  await shows(page, "#state", "Paused");
  await flood();
  await stream.append('"last"');
  await shows(page, "#newer", "40,001 messages after these");
  await shows(page, ".message:last-child .number", "#39999");
  await press(page, "Resume");
  await shows(page, ".message:last-child :is(.number, pre)", ["#80000", '"last"']);
  await submit(page, "#place", "40000");
  await shows(page, ".target pre", /"n": 0,/);
}
