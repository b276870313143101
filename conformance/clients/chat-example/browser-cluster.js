// The chat example against two nodes. Each scenario has a user of its own. chat_example.rs sets the variables.
import assert from "node:assert/strict";
import { eventually, press, setHidden, shows } from "../../tests/inspector/browser-kit.js";
import { startBackEnd } from "./back-end.js";
import { browser, newProfile, openTab, pageErrors, send, showsTurns } from "./browser-tab.js";

const { TAILWATER_URL, KEY, VICTIM_URL, VICTIM_PID } = process.env;
const AS_OPERATOR = { authorization: `Bearer ${KEY}` };
const streamUrl = (path) => `${TAILWATER_URL}/v1/stream/${path}`;
const shared = await startBackEnd();

async function storedTurns(user) {
  return (await fetch(streamUrl(`chat/${user}/turns`), { headers: AS_OPERATOR })).json();
}

/** Asks in a new tab, and waits until the first words are on the page. */
async function midAnswer(profile, user, backEnd = shared) {
  const [tab, question] = [await openTab(profile, backEnd.url, user), `a question from ${user}`];
  await send(tab, question);
  const model = await backEnd.modelFor(question);
  const turn = (state) => [question, model.text(), state];
  model.say(5);
  await showsTurns(tab, turn("Answering"));
  return { tab, model, turn };
}

/** Has the model talk all through `action`. */
async function whileTalking(model, action) {
  const talking = setInterval(() => model.say(1), 20);
  try {
    await action();
  } finally {
    clearInterval(talking);
  }
}

function callBackEnd(path, user, body) {
  return fetch(shared.url + path, { method: "POST", headers: { "x-stand-in-user": user }, body: JSON.stringify(body) });
}

const asking = (id, text) => ({ messages: [{ id, role: "user", parts: [{ type: "text", text }] }] });

/** These spend their time waiting for an idle close, so they run beside the others. */
const slowScenarios = {
  async killedWriter(profile, user) {
    const doomed = await startBackEnd();
    const { tab, turn } = await midAnswer(profile, user, doomed);
    await doomed.kill();
    await showsTurns(tab, turn("Interrupted"));

    // A new process knows the conversation, and the page goes on without a refresh.
    const successor = await startBackEnd(new URL(doomed.url).port);
    await send(tab, "go on");
    const model = await successor.modelFor("go on");
    assert.deepEqual(successor.reported("prompt"), [[`user: ${turn()[0]}`, `assistant: ${turn()[1]}`, "user: go on"]]);
    model.say(3);
    model.finish();
    await showsTurns(tab, turn("Interrupted"), ["go on", model.text(), "Finished"]);
    await tab.reload();
    await showsTurns(tab, turn("Interrupted"), ["go on", model.text(), "Finished"]);
  },

  async longSilence(profile, user) {
    const { tab, model, turn } = await midAnswer(profile, user);
    const head = async (path) => (await fetch(streamUrl(path), { method: "HEAD", headers: AS_OPERATOR })).headers;
    const [{ id }] = await storedTurns(user);
    const idleSeconds = Number((await head(`chat/${user}/answers/${id}`)).get("stream-idle-close"));
    assert.ok(idleSeconds > 0);
    // Without heartbeats, the answer would be closed before this stream is.
    await fetch(streamUrl("canary"), { method: "PUT", headers: { ...AS_OPERATOR, "stream-idle-close": String(idleSeconds + 3) } });
    await eventually(async () => assert.equal((await head("canary")).get("stream-close-reason"), "idle"));
    model.say(5);
    model.finish();
    await showsTurns(tab, turn("Finished"));
  },
};

const scenarios = {
  async refresh(profile, user) {
    const { tab, model, turn } = await midAnswer(profile, user);
    await whileTalking(model, async () => {
      await tab.reload();
      await shows(tab, ".state", "Answering…");
    });
    model.say(5);
    await showsTurns(tab, turn("Answering"));
    model.finish();
    await showsTurns(tab, turn("Finished"));
  },

  async secondTab(profile, user) {
    const early = await openTab(profile, shared.url, user);
    const { tab, model, turn } = await midAnswer(profile, user);
    const late = await openTab(profile, shared.url, user);
    const allShow = (...turns) => Promise.all([early, tab, late].map((each) => showsTurns(each, ...turns)));
    await allShow(turn("Answering"));
    model.say(5);
    await allShow(turn("Answering"));
    model.finish();
    await allShow(turn("Finished"));

    await send(late, "from the last tab");
    const next = await shared.modelFor("from the last tab");
    next.say(2);
    await allShow(turn("Finished"), ["from the last tab", next.text(), "Answering"]);
    await press(early, "Stop");
    await next.isAborted();
    await allShow(turn("Finished"), ["from the last tab", next.text(), "Stopped"]);
  },

  // The stock reader hangs up while its tab is hidden, and does not always come back.
  async switchingTabs(profile, user) {
    const { tab, model, turn } = await midAnswer(profile, user);
    model.say(1);
    await showsTurns(tab, turn("Answering"));

    // The tab is hidden again while its reader reconnects.
    let isReconnecting = false;
    await setHidden(tab, true);
    await tab.route(/live=sse/, () => void (isReconnecting = true), { times: 1 });
    await setHidden(tab, false);
    await eventually(() => assert.ok(isReconnecting));
    await setHidden(tab, true);
    model.say(3);
    await setHidden(tab, false);
    await showsTurns(tab, turn("Answering"));

    await whileTalking(model, async () => {
      for (let round = 0; round < 20; round++) await setHidden(tab, round % 2 === 0);
    });
    await showsTurns(tab, turn("Answering"));
    model.finish();
    await showsTurns(tab, turn("Finished"));
  },

  async stopWhileSilent(profile, user) {
    const { tab, model, turn } = await midAnswer(profile, user);
    await press(tab, "Stop");
    await model.isAborted();
    await showsTurns(tab, turn("Stopped"));
  },

  async stopWhileTalking(profile, user) {
    const { tab, model, turn } = await midAnswer(profile, user);
    await whileTalking(model, async () => {
      await press(tab, "Stop");
      await model.isAborted();
    });
    const [{ id }] = await storedTurns(user);
    const stored = await fetch(streamUrl(`chat/${user}/answers/${id}`), { headers: AS_OPERATOR });
    const text = (await stored.json()).map((chunk) => chunk.delta ?? "").join("");
    assert.ok(model.text().startsWith(text) && text.includes("wörd4 "), text);
    await showsTurns(tab, [turn()[0], text, "Stopped"]);
    await tab.reload();
    await showsTurns(tab, [turn()[0], text, "Stopped"]);
  },

  async failedModel(profile, user) {
    const { tab, model, turn } = await midAnswer(profile, user);
    model.say(5);
    model.fail();
    await showsTurns(tab, turn("Failed"));
  },

  async olderMessages(profile, user) {
    const turns = [];
    const addTurn = async () => {
      const question = `${user} ${turns.length}`;
      assert.equal((await callBackEnd("/api/chat", user, asking(`turn-${turns.length}`, question))).status, 201);
      const model = await shared.modelFor(question);
      model.sayText(`the answer to ${question}`);
      model.finish();
      turns.push([question, model.text(), "Finished"]);
    };
    await callBackEnd("/api/session", user);
    while (turns.length < 23) await addTurn();

    const tab = await openTab(profile, shared.url, user);
    await showsTurns(tab, ...turns.slice(13));
    // A new turn does not shift the pages, and a double click loads one.
    await addTurn();
    await showsTurns(tab, ...turns.slice(13));
    await tab.locator("#older").evaluate((older) => [older.click(), older.click()]);
    await showsTurns(tab, ...turns.slice(3));
    await press(tab, "Show older messages");
    await showsTurns(tab, ...turns);
    assert.ok(await tab.locator("#older").isHidden());
  },

  async tokenForEachUser(profile, user) {
    const { tab, model, turn } = await midAnswer(profile, user);
    // A name that begins with the other's must not be covered by it, nor cover it.
    const neighbour = `${user}2`;
    await showsTurns(await openTab(profile, shared.url, neighbour));
    const [{ id }] = await storedTurns(user);
    const [turns, answer] = [`chat/${user}/turns`, `chat/${user}/answers/${id}`];

    const statusFor = async (name, path, init = {}) => {
      const { token } = await (await callBackEnd("/api/session", name)).json();
      const request = { ...init, headers: { ...init.headers, authorization: `Bearer ${token}` } };
      return tab.evaluate(async ([url, init]) => (await window.plainFetch(url, init)).status, [streamUrl(path), request]);
    };
    await tab.addInitScript(() => (window.plainFetch = fetch));
    await tab.reload();
    const stop = { method: "POST", headers: { "stream-closed": "true", "stream-close-reason": "stopped" } };
    const append = { method: "POST", headers: { "content-type": "application/json" }, body: "{}" };
    assert.equal(await statusFor(user, answer), 200);
    for (const [name, path, init] of [
      [neighbour, turns],
      [neighbour, answer],
      [neighbour, answer, stop],
      [user, `chat/${neighbour}/turns`],
      [user, turns, stop],
      [user, turns, append],
      [user, answer, append],
      [user, answer, { method: "DELETE" }],
    ]) {
      assert.equal(await statusFor(name, path, init), 403, `${name}: ${init?.method ?? "GET"} ${path}`);
    }
    assert.equal((await fetch(streamUrl(answer))).status, 401);
    for (const name of ["", "*", "**", `${user}/answers`, ".."]) assert.equal((await callBackEnd("/api/session", name)).status, 401);

    model.say(5);
    model.finish();
    await showsTurns(tab, turn("Finished"));
  },

  async refusedToken(profile, user) {
    const spoilToken = async (route) => route.fulfill({ json: { ...(await (await route.fetch()).json()), token: "no.longer.valid" } });
    await profile.route("**/api/session", spoilToken, { times: 1 });
    const { tab, model, turn } = await midAnswer(profile, user);
    model.finish();
    await showsTurns(tab, turn("Finished"));
  },

  async sentTwice(profile, user) {
    const tab = await openTab(profile, shared.url, user);
    await tab.route("**/api/chat", (route) => route.fetch().then(() => route.abort()), { times: 1 });
    await send(tab, "only once");
    await shows(tab, "#problem", /did not work/);
    const model = await shared.modelFor("only once");
    const [{ id }] = await storedTurns(user);
    assert.equal((await callBackEnd("/api/chat", user, asking(id, "only once"))).status, 201);
    model.say(5);
    model.finish();
    await showsTurns(tab, ["only once", model.text(), "Finished"]);

    await press(tab, "Send");
    await eventually(async () => assert.equal(await tab.locator("#question").inputValue(), ""));
    assert.equal((await storedTurns(user)).length, 1);
    assert.equal(shared.reported("asked").filter((question) => question === "only once").length, 1);
  },

  async badInput(profile, user) {
    const tab = await openTab(profile, shared.url, user);
    for (const body of [null, {}, { messages: [] }, asking("a", " "), asking("a", 7), asking("../turns", "hi")]) {
      assert.equal((await callBackEnd("/api/chat", user, body)).status, 400);
    }
    assert.equal((await callBackEnd("/api/chat", user, asking("a", "x".repeat(65 * 1024)))).status, 413);

    const markup = '<b>bold</b> &amp; <img src="x">\n  🌊';
    await send(tab, markup);
    const model = await shared.modelFor(markup);
    model.sayText(markup);
    model.finish();
    await showsTurns(tab, [markup, markup, "Finished"]);
    assert.equal(await tab.locator("#turns p *").count(), 0);
  },
};

async function killedNode(profile, user) {
  const victimsReaders = async () => {
    const metrics = await (await fetch(`${VICTIM_URL}/metrics`, { headers: AS_OPERATOR })).text();
    return Number(metrics.match(/^tailwater_live_readers (\d+)/m)[1]);
  };
  await eventually(async () => assert.equal(await victimsReaders(), 0));
  const { tab, model, turn } = await midAnswer(profile, user);
  const tabs = [tab];
  // nginx chooses each reader's node.
  while (tabs.length < 2 || (await victimsReaders()) === 0) {
    assert.ok(tabs.length < 30, "no reader came to the node that is to be killed");
    if (tabs.length % 2 === 0) await fetch(`${TAILWATER_URL}/healthz`); // Shifts nginx's rotation.
    tabs.push(await openTab(await newProfile(), shared.url, user));
    await showsTurns(tabs.at(-1), turn("Answering"));
    model.say(1);
    await showsTurns(tabs.at(-1), turn("Answering"));
  }
  const cutReads = [];
  for (const each of tabs) each.on("requestfailed", (request) => cutReads.push(request.url()));

  await whileTalking(model, async () => {
    const hasNewWord = () => shows(tab, ".answer", new RegExp(`wörd${model.text().split(" ").length} `));
    await hasNewWord();
    process.kill(Number(VICTIM_PID), "SIGKILL");
    await hasNewWord();
  });
  model.say(5);
  await Promise.all(tabs.map((each) => showsTurns(each, turn("Answering"))));
  assert.match(cutReads.join(), /live=sse/);
  model.finish();
  await Promise.all(tabs.map((each) => showsTurns(each, turn("Finished"))));
}

async function run([name, scenario]) {
  const [profile, began] = [await newProfile(), Date.now()];
  try {
    await scenario(profile, name);
    console.log(`${name}: ${Date.now() - began} ms`);
  } catch (error) {
    console.error(name, error);
    process.exitCode = 1;
  }
  await profile.close();
}

const slowOnes = Promise.all(Object.entries(slowScenarios).map(run));
for (const scenario of Object.entries(scenarios)) await run(scenario);
await slowOnes;
await run(["killedNode", killedNode]);
await browser.close();
// The stock reader leaves this rejection unhandled when its tab is hidden as it reconnects.
assert.deepEqual(pageErrors.filter((error) => !error.startsWith("FetchBackoffAbortError")), []);
if (!process.exitCode) console.log("all passed");
// The back ends end with this process.
process.exit();
