// The messages of the chat, as they are shown.
"use strict";

let following = true, lastScrollTop = 0;

// Makes a change to the log, and stays at its end unless the user has scrolled up.
function changeLog(change) {
  const log = $("#log"), atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 2;
  following = atEnd || (following && log.scrollTop >= lastScrollTop);
  change();
  if (following) log.scrollTop = log.scrollHeight;
  lastScrollTop = log.scrollTop;
}

function followLog() {
  changeLog(() => {});
}

new ResizeObserver(followLog).observe($("#log"));

function showQuestion({ text, images }) {
  const bubble = make("div", { className: "user" });
  // An image has its height only once it has loaded.
  bubble.append(...images.map(image => make("img", { ...image, onload: followLog })));
  bubble.append(make("p", { className: "text", textContent: text }));
  $("#log").append(bubble);
  $("#log").scrollTop = $("#log").scrollHeight;
  return bubble;
}

// Marks where the messages that the model still gets begin.
function showLeftOutBefore(bubble) {
  const textContent = "The messages above no longer fit, so the model does not see them.";
  changeLog(() => {
    $("#log .left-out")?.remove();
    bubble.before(make("p", { className: "left-out faint", textContent }));
  });
}

// An answer that is streamed into the log.
class Answer {
  element = fromTemplate("#answer");
  finishReason = null;
  // Appending to a text node keeps a selection in it.
  #text = $(".text", this.element).appendChild(new Text());
  #reasoning = $(".reasoning", this.element).appendChild(new Text());
  #asked = performance.now();
  // When tokens first and last arrived, and how many there were by then.
  #first = null;
  #last = null;

  constructor() {
    changeLog(() => $("#log").append(this.element));
  }

  get isEmpty() {
    return !this.#text.data.trim() && !this.#reasoning.data.trim();
  }

  get message() {
    const message = { role: "assistant", content: this.#text.data };
    return this.#reasoning.data ? { ...message, reasoning_content: this.#reasoning.data } : message;
  }

  add({ choices: [choice], usage }, time) {
    const text = choice?.text ?? choice?.delta?.content, reasoning = choice?.delta?.reasoning_content;
    this.finishReason = choice?.finish_reason ?? this.finishReason;
    if (usage?.completion_tokens > (this.#last?.tokens ?? 0)) {
      this.#last = { time, tokens: usage.completion_tokens };
      this.#first ??= this.#last;
    }
    changeLog(() => {
      this.#text.appendData(text ?? "");
      this.#reasoning.appendData(reasoning ?? "");
      if (reasoning?.trim()) $("details", this.element).hidden = false;
      if (text) setText($("summary", this.element), "Reasoning");
    });
  }

  end(notice, failed) {
    changeLog(() => {
      this.element.setAttribute("aria-busy", false);
      setText($("summary", this.element), "Reasoning");
      setText($(".notice", this.element), notice);
      $(".notice", this.element).classList.toggle("error", failed);
      setText($(".speed", this.element), this.#speed());
    });
  }

  #speed() {
    const first = this.#first, last = this.#last;
    if (!first) return "";
    const rate = 1000 * (last.tokens - first.tokens) / (last.time - first.time);
    return [
      `${count(last.tokens)} token${last.tokens === 1 ? "" : "s"}`,
      // An answer that arrived in one piece has no rate.
      last.time > first.time && `${rate.toFixed(1)} tokens/s`,
      `${((first.time - this.#asked) / 1000).toFixed(2)} s to first token`,
    ].filter(Boolean).join(" · ");
  }
}
