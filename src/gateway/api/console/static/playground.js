// One prompt, streamed to two models at once.

import { stream } from "./api.js";
import { $, badge, duration, element, figure, givenNumbers, offerModels, rough, whole } from "./dom.js";
import { Reply } from "./reply.js";

const ALTERNATIVES = 5;
const ENDINGS = { stop: "Finished", length: "Reached the token limit" };

class Pane {
  constructor(side) {
    this.select = element("select", { "aria-label": `${side} model` });
    this.kind = element("span");
    this.output = element("div", { class: "output" });
    this.error = element("p", { class: "error", role: "alert" });
    this.figures = element("dl");
    this.state = element("span", { class: "state", role: "status" });
    const [head, foot] = [element("div", { class: "head" }), element("div", { class: "foot" })];
    head.append(this.select, this.kind);
    foot.append(this.figures, this.state);
    this.node = element("article", { class: "card pane" }, head, this.output, this.error, foot);
    this.select.addEventListener("change", () => {
      this.describe();
      this.clear(); // or one model's reply would stand under another's name
    });
    this.clear();
  }

  offer(models, preferred) {
    const isFirst = !this.select.value;
    this.models = models;
    offerModels(this.select, models);
    if (isFirst && preferred) this.select.value = preferred.name;
    this.describe();
  }

  describe() {
    const model = this.models.find((each) => each.name === this.select.value);
    const kind = model && (model.base ? badge("fine-tune", "accent") : badge("base"));
    this.kind.replaceChildren(kind ?? "", model && model.state !== "serving" ? badge(model.state, "warn") : "");
  }

  clear() {
    for (const part of [this.output, this.error, this.state]) part.replaceChildren();
    this.measure({});
  }

  measure({ start, first, last, tokens }) {
    this.figures.replaceChildren(
      figure("First token", first ? duration((first - start) / 1000) : "–"),
      figure("Tokens/s", tokens > 1 && last > first ? rough(((tokens - 1) * 1000) / (last - first)) : "–"),
      figure("Tokens", tokens ? whole(tokens) : "–"),
    );
  }

  async run(body, signal) {
    this.clear();
    const reply = new Reply(this.output);
    const times = { start: performance.now(), tokens: 0 };
    const ticker = setInterval(() => this.measure(times), 200); // not for each token: there may be thousands a second
    let ending = "Finished";
    this.select.disabled = true;
    this.node.setAttribute("aria-busy", true);
    this.state.textContent = "Waiting…";
    try {
      for await (const chunk of stream("v1/chat/completions", { ...body, model: this.select.value }, signal)) {
        const [choice] = chunk.choices;
        const tokens = choice?.logprobs?.content ?? [];
        if (tokens.length || choice?.finish_reason) {
          if (!times.first) this.state.textContent = "Writing…";
          times.last = performance.now();
          times.first ??= times.last;
        }
        if (choice) reply.add(choice.delta, tokens);
        if (choice?.finish_reason) ending = ENDINGS[choice.finish_reason] ?? choice.finish_reason;
        times.tokens = chunk.usage?.completion_tokens ?? times.tokens + tokens.length;
      }
    } catch (error) {
      ending = signal.aborted ? "Stopped" : "Failed";
      const advice = error.wait ? ` Try again in ${error.wait} s.` : "";
      if (!signal.aborted) this.error.textContent = error.message + advice;
    }
    clearInterval(ticker);
    this.measure(times);
    this.state.textContent = `${ending} · seed ${body.seed}`;
    this.node.setAttribute("aria-busy", false);
    this.select.disabled = false;
  }
}

const form = $("#ask");
const panes = [new Pane("Left"), new Pane("Right")];
let running = null;

export function update(status) {
  const models = status.models.filter((model) => model.kind === "chat");
  const baseOf = (tuned) => models.find((model) => model.name === tuned.base);
  const tuned = models.find((model) => model.base && baseOf(model));
  panes[0].offer(models, tuned ? baseOf(tuned) : models[0]);
  panes[1].offer(models, tuned ?? models[1] ?? models[0]);
  for (const pane of panes) {
    pane.output.dataset.hint = models.length ? "The reply appears here." : "No chat model is served to this key.";
  }
  showButtons();
}

function showButtons() {
  $("#run").disabled = Boolean(running) || !panes[0].select.value;
  $("#stop").disabled = !running;
}

async function run() {
  const { prompt, system } = form.elements;
  const body = {
    messages: [
      ...(system.value ? [{ role: "system", content: system.value }] : []),
      { role: "user", content: prompt.value },
    ],
    seed: Math.floor(Math.random() * 100_000),
    ...givenNumbers(form, "temperature", "max_tokens", "seed"),
    stream: true,
    stream_options: { include_usage: true },
    logprobs: true,
    top_logprobs: ALTERNATIVES,
  };
  running = new AbortController();
  showButtons();
  await Promise.all(panes.map((pane) => pane.run(body, running.signal)));
  running = null;
  showButtons();
}

$("#panes").append(...panes.map((pane) => pane.node));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  run();
});
form.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  $("#run").click();
});
$("#stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && document.body.dataset.view === "playground") running?.abort();
});
$("#tint").addEventListener("change", (event) => $("#panes").classList.toggle("plain", !event.target.checked));
