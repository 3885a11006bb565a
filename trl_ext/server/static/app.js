// Sign in, and show the screen that the address names.

import { dataScreen } from "./data/data.js";
import { formScreen } from "./form/form.js";
import { jobScreen } from "./job/job.js";
import { listScreen } from "./jobs/list.js";
import { overlayScreen } from "./jobs/overlay.js";
import { adoptToken } from "./shared/api.js";
import { loadCatalog } from "./shared/catalog.js";
import { fill, h, waiting } from "./shared/dom.js";
import { message } from "./shared/messages.js";

const SCREENS = { data: dataScreen, jobs: listScreen, job: jobScreen, new: formScreen, compare: overlayScreen };
const OLD_LINK = "That link is from an earlier start of the server. You are still signed in from before.";
const main = document.querySelector("main");
let leaving = new AbortController();

/** A screen that is drawn again keeps its old content and its place until the new is there. */
async function show({ isAgain = false } = {}) {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  if (!isAgain) fill(main, waiting("Loading…"));
  try {
    let notice;
    if (location.hash.startsWith("#token=")) {
      if (!(await adoptToken(location.hash.slice("#token=".length))))
        notice = h("p", { class: "note", role: "status" }, OLD_LINK);
      history.replaceState(null, "", "#/jobs");
    }
    await loadCatalog();
    const { pathname, searchParams: query } = new URL(location.hash.slice(1) || "/jobs", location.origin);
    const [, asked, subject] = pathname.split("/");
    const name = Object.hasOwn(SCREENS, asked) ? asked : "jobs";
    for (const link of document.querySelectorAll("header nav a")) {
      link.ariaCurrent = link.dataset.screens.split(" ").includes(name) ? "page" : null;
    }
    // A screen keeps its state in the address, so that Back, a reload and a bookmark all bring it back.
    const remember = (path = pathname) =>
      signal.aborted || history.replaceState(null, "", `#${path}${query.size ? `?${query}` : ""}`);
    const reload = () => signal.aborted || show({ isAgain: true });
    const content = await SCREENS[name]({ subject, query, signal, remember, reload });
    if (signal.aborted) return;
    fill(main, notice, content);
    document.title = `${main.querySelector("h1").textContent} · trl-ext`;
    main.focus({ preventScroll: true });
  } catch (error) {
    if (signal.aborted) return;
    fill(
      main,
      h(
        "section",
        { class: "stack" },
        h("p", { class: "error", role: "alert" }, message(error.message)),
        h("div", {}, h("button", { onclick: () => show() }, "Try again")),
      ),
    );
  }
}

const { style } = document.documentElement;
style.colorScheme = localStorage.theme ?? "";
document.querySelector("#theme").addEventListener("click", () => {
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = style.colorScheme = isDark ? "light" : "dark";
});
addEventListener("hashchange", () => show());
show();
