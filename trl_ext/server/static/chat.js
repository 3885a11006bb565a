import { events, request } from "./api.js";
import { alertLine, attempt, fill, h, section } from "./dom.js";

export function chat(job) {
  const [alert, turns] = [alertLine(), h("div", { class: "stack", role: "log" })];
  const input = h("input", { class: "grow", required: true, "aria-label": "Message", placeholder: "Ask the trained model", autocomplete: "off" });
  const bubble = (role, text) => turns.appendChild(h("p", { class: `text turn ${role}` }, text));
  let history = [];

  const send = attempt(alert, async () => {
    const [earlier, question] = [history, { role: "user", content: input.value }];
    bubble("user", question.content);
    input.value = "";
    const reply = bubble("assistant", "…");
    let text = "";
    for await (const { event, data } of events(await request("POST", `/jobs/${job.id}/chat`, { messages: [...earlier, question] }))) {
      if (event === "error") throw new Error(data);
      reply.textContent = text = event === "piece" ? text + data : data.text;
    }
    earlier.push(question, { role: "assistant", content: text });
  });
  const reset = () => {
    history = [];
    fill(turns);
  };
  const form = h("form", { class: "row", onsubmit: send }, input, h("button", {}, "Send"), h("button", { type: "button", onclick: reset }, "Reset"));
  return section("Chat", h("div", { class: "stack" }, turns, alert, form));
}
