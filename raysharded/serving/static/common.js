// What the other scripts share. Text from the server, the model or the user never becomes markup.
"use strict";

const $ = (selector, within = document) => within.querySelector(selector);
const root = location.origin + location.pathname.replace(/\/?$/, "/");
let apiKey = "";

function make(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function fromTemplate(id) {
  return $(id).content.firstElementChild.cloneNode(true);
}

// Replacing a text with itself would drop the user's selection.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showText(element, text) {
  setText(element, text);
  element.hidden = !text;
}

function count(number) {
  return number.toLocaleString("en");
}

class ApiError extends Error {
  // Without `error`, the answer came from a proxy in front of the model's server.
  constructor(status, error) {
    // Ray Serve's proxy listens before it has the routes, and answers 404 until then.
    const ofProxy = status === 404 ? "The server is starting." : `The server answered with status ${status}.`;
    super(error?.message ?? ofProxy);
    Object.assign(this, { status, code: error?.code, fromProxy: !error });
  }
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const response = await fetch(root + path, { headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(response.status, body?.error);
}

function explain(error) {
  return error instanceof ApiError ? error.message : "The connection to the server failed.";
}

// Each server-sent event, with the time at which it arrived.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done;) {
    const blocks = (rest + part.value).split("\n\n"), time = performance.now();
    rest = blocks.pop();
    for (const block of blocks.filter(each => each.startsWith("data: "))) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new ApiError(response.status, event.error);
      yield [event, time];
    }
  }
  throw new Error("The stream ended early.");
}
