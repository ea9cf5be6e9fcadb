// The toast that carries errors and news.

import { $ } from "./dom.js";

let timer;
let subject;

function show(text, kind) {
  clearTimeout(timer);
  $("message").textContent = text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");
  Object.assign($("toast"), { className: kind, hidden: false });
  $("dismiss").onclick = () => ($("toast").hidden = true);
}

export function tell(text) {
  subject = null;
  show(text, "news");
  timer = setTimeout(() => ($("toast").hidden = true), 5000);
}

/** An error stays until it is dismissed, or until what it is `about` succeeds. Cancelling is none. */
export function complain(error, about) {
  if (error.name === "AbortError") return;
  subject = about;
  show(error.message, "error");
}

export function resolved(about) {
  if (subject === about) $("toast").hidden = true;
}
