// Send files one after another. Their tray stays in view on every screen, so no one has to wait for them.

import { authorisation, reasonIn } from "../shared/api.js";
import { loadCatalog } from "../shared/catalog.js";
import { button, fill, h } from "../shared/dom.js";
import { message } from "../shared/messages.js";

const SHOWN_WHEN_DONE = 4000;
let queue = Promise.resolve();

/** Gives a promise for each file: of its upload, or of null if that was refused. */
export function upload(files) {
  return [...files].map((file) => {
    const bar = h("progress", { value: 0, max: 1, "aria-label": `Uploading ${file.name}` });
    const [state, line] = [h("div", {}, bar), h("div", { class: "upload" })];
    fill(line, h("b", { class: "clip" }, file.name), state);
    document.querySelector("#tray").append(line);

    const succeed = async (stored) => {
      await loadCatalog().catch(() => {}); // so that an open form can offer it
      fill(state, h("small", { class: "good" }, "Uploaded"));
      setTimeout(() => line.remove(), SHOWN_WHEN_DONE);
      dispatchEvent(new Event("uploaded"));
      return stored;
    };
    const fail = (error) => {
      fill(
        state,
        h("p", { class: "bad", role: "alert" }, `${file.name} was not uploaded. `, message(error.message)),
        button("Dismiss", () => line.remove()),
      );
      return null;
    };
    return (queue = queue.then(() => send(file, (share) => (bar.value = share))).then(succeed, fail));
  });
}

/** `fetch` does not tell how much it has sent. */
function send(file, onProgress) {
  return new Promise((resolve, reject) => {
    const [request, body] = [new XMLHttpRequest(), new FormData()];
    body.append("file", file);
    request.open("POST", "/api/uploads");
    request.setRequestHeader("Authorization", authorisation());
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    request.onload = () =>
      request.status === 201
        ? resolve(request.response)
        : reject(new Error(reasonIn(request.response ?? { detail: request.statusText })));
    request.onerror = () =>
      reject(new Error("The connection broke. The server may be down, or the file over its limit."));
    request.send(body);
  });
}
