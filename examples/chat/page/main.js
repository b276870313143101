// Shows the conversation. All text goes in through `textContent`, so none of it can become markup.
import { generateId } from "ai";
import { Conversation } from "./conversation.js";
import { openSession } from "./session.js";

const LABELS = {
  answering: "Answering…",
  finished: "Finished",
  stopped: "Stopped",
  failed: "Failed: the model did not finish",
  interrupted: "Interrupted: the back end went away",
};

/** @type {(selector: string, parent?: ParentNode) => HTMLElement} */
const find = (selector, parent = document) => /** @type {HTMLElement} */ (parent.querySelector(selector));
const input = /** @type {HTMLTextAreaElement} */ (find("#question"));
const composer = /** @type {HTMLFormElement} */ (find("#composer"));
const turnTemplate = /** @type {HTMLTemplateElement} */ (find("#turn"));

/** @type {Set<string>} The turns whose answers have not ended. */
const answering = new Set();
/** @type {Promise<unknown>} Settles when all the answers on the page have ended. */
let allAnswered = Promise.resolve();

const user = new URLSearchParams(location.search).get("user");
if (user) openChat(user).catch(showProblem);
else showSignIn();

function showSignIn() {
  find("#sign-in").hidden = false;
  find("#name").focus();
}

/** @param {string} user */
async function openChat(user) {
  const signInHeaders = { "X-Stand-In-User": encodeURIComponent(user) };
  const session = await openSession(signInHeaders);
  const conversation = new Conversation({ url: session.url }, signInHeaders);
  find("#model").textContent = `Model: ${session.modelName}`;
  find("#user").textContent = `${user} · switch`;

  const newest = await conversation.page();
  showPage(conversation, newest);
  enableComposer(conversation);
  // A tab follows either an answer or the turns, so it holds one connection. Over HTTP/1.1, all tabs share six.
  await allAnswered;
  for await (const turn of conversation.turnsAfter(newest.nextOffset)) {
    find("#turns").append(turnElement(conversation, turn));
    await allAnswered;
  }
}

/**
 * @param {Conversation} conversation
 * @param {Awaited<ReturnType<Conversation["page"]>>} page
 */
function showPage(conversation, page) {
  find("#turns").prepend(...page.turns.map((turn) => turnElement(conversation, turn)));
  const older = find("#older");
  if (!page.hasOlder && document.activeElement === older) find("main").focus();
  older.hidden = !page.hasOlder;
  older.onclick = function loadOlder() {
    // A second click must not load the same page again.
    older.onclick = null;
    conversation.page(page.firstOffset).then(
      (earlier) => showPage(conversation, earlier),
      (error) => {
        older.onclick = loadOlder;
        showProblem(error);
      },
    );
  };
}

/**
 * @param {Conversation} conversation
 * @param {import("../streams.js").Turn} turn
 */
function turnElement(conversation, turn) {
  const element = find("li", document.importNode(turnTemplate.content, true));
  find(".question", element).textContent = turn.question;
  allAnswered = Promise.all([allAnswered, showAnswer(conversation, turn.id, element).catch(showProblem)]);
  return element;
}

/**
 * @param {Conversation} conversation
 * @param {string} id
 * @param {HTMLElement} element
 */
async function showAnswer(conversation, id, element) {
  try {
    for await (const { text, ending } of conversation.follow(id)) {
      find(".answer", element).textContent = text;
      find(".state", element).textContent = LABELS[ending ?? "answering"];
      element.dataset.state = ending ?? "answering";
      setAnswering(id, !ending);
    }
  } finally {
    element.ariaBusy = "false";
    setAnswering(id, false);
  }
}

/**
 * @param {string} id
 * @param {boolean} isAnswering
 */
function setAnswering(id, isAnswering) {
  if (isAnswering) answering.add(id);
  else answering.delete(id);
  if (answering.size === 0 && document.activeElement === find("#stop")) input.focus();
  find("#send").hidden = answering.size > 0;
  find("#stop").hidden = answering.size === 0;
}

/** @param {Conversation} conversation */
function enableComposer(conversation) {
  // The id lasts until the text changes, so sending again after an error cannot ask twice.
  let id = generateId();
  input.oninput = () => (id = generateId());

  composer.onsubmit = async (event) => {
    event.preventDefault();
    if (input.readOnly || answering.size > 0 || !input.value.trim()) return;
    input.focus();
    input.readOnly = true;
    find("#problem").textContent = "";
    find("main").scrollTop = 0;
    await conversation.ask({ id, question: input.value }).then(() => composer.reset(), showProblem);
    input.readOnly = false;
  };
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  };
  find("#stop").onclick = () => answering.forEach((id) => conversation.stop(id).catch(showProblem));
  composer.hidden = false;
  input.focus();
}

/** @param {Error} error */
function showProblem(error) {
  find("#problem").textContent = `That did not work: ${error.message}`;
}
