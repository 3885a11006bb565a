// Talk to a model. The screen shows exactly the turns that the model is given.

import { request } from "../shared/api.js";
import { alertLine, button, field, fill, folded, h, keepingAtEnd } from "../shared/dom.js";
import { events } from "../shared/events.js";
import { complain } from "../shared/messages.js";

export function chat(job, model, signal) {
  const [alert, turns] = [
    alertLine(),
    h("div", { class: "turns", role: "log", tabindex: 0, "aria-label": "Conversation" }),
  ];
  const input = h("input", {
    class: "grow",
    required: true,
    "aria-label": "Message",
    placeholder: "Ask the model",
    autocomplete: "off",
  });
  const longest = h("input", { type: "number", min: 1, max: 8192, value: 512, required: true });
  const temperature = h("input", { type: "number", min: 0, max: 10, step: "any", value: 0.7, required: true });
  const submit = h("button", {}, "Send");
  let [history, pending] = [[], null];

  async function answer(messages, bubble, signal) {
    const body = { model, messages, max_new_tokens: Number(longest.value), temperature: Number(temperature.value) };
    let text = "";
    for await (const { event, data } of events(await request("POST", `/jobs/${job.id}/chat`, body, signal))) {
      if (event === "error") throw new Error(data);
      text = event === "piece" ? text + data : data.text;
      const note =
        event === "result" &&
        (data.stop_reason === "length" ? `Cut off at ${body.max_new_tokens} tokens.` : !text && "The reply is empty.");
      keepingAtEnd(turns, () => fill(bubble, text, note && h("small", { class: "warning" }, note)));
      if (event === "result") return text;
    }
    throw new Error("The reply broke off.");
  }

  async function send(event) {
    event.preventDefault();
    if (pending) return;
    const own = (pending = new AbortController());
    const question = { role: "user", content: input.value };
    const bubbles = [
      h("p", { class: "text turn user" }, question.content),
      h("p", { class: "text turn assistant" }, "…"),
    ];
    fill(alert);
    turns.append(...bubbles);
    [turns.scrollTop, input.value, submit.ariaDisabled] = [turns.scrollHeight, "", "true"];
    try {
      const content = await answer([...history, question], bubbles[1], AbortSignal.any([signal, own.signal]));
      history.push(question, { role: "assistant", content });
    } catch (error) {
      if (own.signal.aborted || signal.aborted) return;
      for (const bubble of bubbles) bubble.remove();
      input.value ||= question.content;
      complain(alert, error);
    }
    [pending, submit.ariaDisabled] = [null, null];
  }

  function reset() {
    pending?.abort();
    [history, pending, submit.ariaDisabled] = [[], null, null];
    fill(turns);
    fill(alert);
  }

  const sampling = folded(
    "Sampling",
    h(
      "div",
      { class: "grid narrow" },
      field("Longest reply", longest, "In tokens."),
      field("Temperature", temperature, "0 is greedy."),
    ),
  );
  return h(
    "div",
    { class: "stack chat" },
    h("h3", {}, "Chat"),
    turns,
    alert,
    h("form", { class: "row", onsubmit: send }, input, submit, button("Reset", reset)),
    sampling,
  );
}
