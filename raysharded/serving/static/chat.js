// Sends messages, and keeps the history within the context.
"use strict";

const MAX_COMPLETION_TOKENS = 256;
// `turns` are those that the model still gets. `full` is whether the last answer filled the context.
let chat = { turns: [], full: false };
// The controller of the request under way.
let answering = null;

function userMessage({ text, images }) {
  if (!images.length) return { role: "user", content: text };
  const content = images.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  if (text.trim()) content.push({ type: "text", text });
  return { role: "user", content };
}

function generate(path, input) {
  // The usage in every chunk gives a stopped answer its speed too.
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ model: $("#model").value, stream: true, stream_options, temperature: 0.7, ...input });
  return call(path, { method: "POST", body, signal: answering.signal });
}

// Dropping half at once leaves room for answers, and a prefix that stays cached for several turns.
function newerHalf(turns) {
  return turns.slice(Math.ceil(turns.length / 2));
}

// The response, and the turns that fitted in front of the question.
async function request(question, turns) {
  if (!served.chat) {
    const max_tokens = Math.min(MAX_COMPLETION_TOKENS, served.max_context >> 1);
    return [await generate("v1/completions", { prompt: question.content, max_tokens }), turns];
  }
  try {
    const messages = [...turns.flatMap(turn => turn.messages), question];
    return [await generate("v1/chat/completions", { messages }), turns];
  } catch (error) {
    const tooMuch = error.code === "context_length_exceeded" || error.status === 413;
    if (tooMuch && turns.length) return request(question, newerHalf(turns));
    throw error;
  }
}

function noticeFor(answer, error) {
  if (error) return error.name === "AbortError" ? "Stopped." : explain(error);
  if (answer.finishReason === "length") {
    return served.chat
      ? `The answer was cut off: the context of ${count(served.max_context)} tokens is full. ` +
        "Your next message leaves out the oldest ones."
      : "The text was cut off at the limit for one answer.";
  }
  return answer.message.content.trim() ? "" : "The model gave an empty answer.";
}

async function ask(draft) {
  const own = chat, question = userMessage(draft), bubble = showQuestion(draft), answer = new Answer();
  let response, turns, error;
  try {
    [response, turns] = await request(question, own.full ? newerHalf(own.turns) : own.turns);
    for await (const [event, time] of events(response)) answer.add(event, time);
  } catch (caught) {
    error = caught;
  }
  if (own !== chat) return;  // A new chat was begun.
  const failed = Boolean(error) && error.name !== "AbortError";
  if (error && answer.isEmpty) {
    bubble.remove();
    answer.element.remove();
    restoreDraft(draft);
    return complain(failed ? explain(error) : "");
  }
  answer.end(noticeFor(answer, error), failed);
  if (!served.chat) return;
  if (turns.length < own.turns.length) showLeftOutBefore(turns[0]?.bubble ?? bubble);
  // A model that is shown an empty answer of its own tends to give another.
  const { message } = answer;
  own.turns = message.content.trim() ? [...turns, { bubble, messages: [question, message] }] : turns;
  own.full = answer.finishReason === "length";
}

// Stop is a button of its own, so that a double click on Send does not reach it.
function setAnswering(controller) {
  answering = controller;
  if (document.activeElement.matches("#send, #stop")) $("#message").focus();
  $("#send").disabled = Boolean(controller);
  $("#stop").hidden = !controller;
}

$("#composer").addEventListener("submit", async event => {
  event.preventDefault();
  const draft = !answering && takeDraft();
  if (!draft) return;
  complain("");
  setAnswering(new AbortController());
  await ask(draft).finally(() => setAnswering(null));
});
$("#message").addEventListener("keydown", event => {
  // Safari ends a composition before it reports that Enter, which only the key code tells.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  $("#composer").requestSubmit();
});
$("#stop").addEventListener("click", () => answering?.abort());
document.addEventListener("keydown", event => {
  if (event.key === "Escape" && !event.isComposing) answering?.abort();
});
$("#clear").addEventListener("click", () => {
  answering?.abort();
  chat = { turns: [], full: false };
  $("#log").replaceChildren();
  complain("");
  $("#message").focus();
});
