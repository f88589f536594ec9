// Polls /status, draws the header and the pipeline, and asks for the key.
"use strict";

const POLL_MS = 1000, STATUS_TIMEOUT_MS = 8000;
// The last answer of /status.
let served = null;

function size(bytes) {
  if (bytes >= 2 ** 40) return `${(bytes / 2 ** 40).toFixed(1)} TiB`;
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.ceil(bytes / 2 ** 20)} MiB`;
}

function percent(share) {
  return `${Math.round(100 * share)}%`;
}

function fill(bar, share) {
  bar.style.width = `${100 * share}%`;
}

function drawStage(card, stage, index) {
  const [start, end] = stage.layers, layers = served.stages.at(-1).layers[1];
  const memory = stage.memory, budget = memory.budget_bytes;
  const weights = memory.weight_bytes + (stage.offload?.cache_bytes ?? 0);
  setText($("h3", card), `Stage ${index}`);
  setText($(".range", card), `layers ${start}–${end - 1}`);
  $(".own", card).style.marginLeft = `${100 * start / layers}%`;
  fill($(".own", card), (end - start) / layers);
  setText($(".where", card), `${stage.device_name} · ${stage.device} · ${stage.node} · pid ${stage.pid}`);
  setText($(".planned", card), `${size(memory.peak_bytes)} of ${size(budget)}`);
  fill($(".weights", card), weights / budget);
  fill($(".kv", card), memory.kv_bytes / budget);
  fill($(".other", card), (memory.peak_bytes - weights - memory.kv_bytes) / budget);
  setText($(".measure", card), stage.device === "cpu" ? "Whole process" : "Held by PyTorch");
  setText($(".used", card), memory.used_bytes ? size(memory.used_bytes) : "not measured yet");
  setText($(".load", card), percent(stage.busy_share));
  fill($(".busy", card), stage.busy_share);
  $(".offload", card).hidden = !stage.offload;
  if (stage.offload) drawOffload(card, stage.offload);
}

function drawOffload(card, offload) {
  setText($(".resident", card), percent(offload.resident_share));
  setText($(".host", card), size(offload.host_bytes));
  setText($(".fetched", card), size(offload.fetched_bytes));
  setText($(".hit-rate", card), offload.hit_rate === null ? "not measured yet" : percent(offload.hit_rate));
  fill($(".hits", card), offload.hit_rate ?? 0);
}

function drawPipeline() {
  const cards = $("#stages"), stages = served.stages;
  if (cards.children.length !== stages.length) cards.replaceChildren(...stages.map(() => fromTemplate("#stage")));
  stages.forEach((stage, index) => drawStage(cards.children[index], stage, index));
  $("#about-cpu").hidden = !stages.some(stage => stage.device === "cpu");
  $("#about-gpu").hidden = stages.every(stage => stage.device === "cpu");

  const { kv_blocks_used: used, kv_blocks_cached: cached, kv_blocks_total: total } = served;
  setText($("#queue"), `${served.running} running, ${served.waiting} waiting`);
  setText($("#blocks"), `${count(used)} used, ${count(cached)} cached, of ${count(total)}`);
  fill($("#used"), used / total);
  fill($("#cached"), cached / total);
}

function drawModel(replicas) {
  setText($("#name"), served.model);
  setText($("#facts"), `weights ${served.weights} · context ${count(served.max_context)} tokens` +
    (replicas > 1 ? ` · one of ${replicas} replicas` : ""));
  const picker = $("#model"), names = [served.model, ...served.adapters], chosen = picker.value;
  if (JSON.stringify(names) !== JSON.stringify([...picker.options].map(option => option.value))) {
    picker.replaceChildren(...names.map((name, index) => new Option(index ? name : "base model", name)));
    if (names.includes(chosen)) picker.value = chosen;
  }
  picker.hidden = names.length === 1;
  $("#message").placeholder = served.chat ? "Message" : "Text to continue (no chat template)";
  $("#attach").hidden = !(served.chat && served.images);
}

// The state and the trouble to show when /status fails.
function diagnose(error) {
  if (error.name === "TimeoutError") {
    return ["not answering", `The server has not answered for ${STATUS_TIMEOUT_MS / 1000} seconds or more.`];
  }
  if (!(error instanceof ApiError)) return ["offline", "The server cannot be reached. This page keeps trying."];
  if (error.status === 401) return [apiKey ? "wrong key" : "locked", ""];
  const starting = error.status === (error.fromProxy ? 404 : 503);
  return [starting ? "starting" : "unavailable", error.message];
}

async function refresh() {
  let state, trouble, failure;
  try {
    const answer = await (await call("status", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) })).json();
    const replicas = answer.replicas ?? [answer];
    // Any replica may answer, so stay with the one that is drawn.
    served = replicas.find(each => each.replica === served?.replica) ?? answer;
    drawModel(replicas.length);
    drawPipeline();
    ({ state, trouble } = served);
  } catch (error) {
    failure = error;
    [state, trouble] = diagnose(error);
  }
  setText($("#state"), state);
  $("#state").dataset.state = state;
  showText($("#trouble"), trouble ?? "");
  $("#figures").hidden = Boolean(failure);
  $("#unknown").hidden = !failure;
  const locked = failure?.status === 401;
  reveal($("#login"), locked, $("#key"));
  reveal($("#chat"), !locked && served, $("#message"));
}

function reveal(part, shown, field) {
  const appears = shown && part.hidden;
  part.hidden = !shown;
  if (appears) field.focus();
}

async function poll() {
  if (!document.hidden && $("#login").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

$("#login").addEventListener("submit", event => {
  event.preventDefault();
  apiKey = $("#key").value.trim();
  refresh();
});
poll();
