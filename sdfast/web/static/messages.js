// The toast that carries errors and news.

import { $, setText } from "./dom.js";

let timer;
let subject;

function show(text, kind, action, label) {
  clearTimeout(timer);
  $("message").textContent = text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");
  Object.assign($("toast"), { className: kind, hidden: false });
  setText($("offer"), action && label);
  $("offer").onclick = () => {
    $("toast").hidden = true;
    action();
  };
  $("dismiss").onclick = () => ($("toast").hidden = true);
}

/** With an `action`, the news has a button for it. */
export function tell(text, action, label = "Undo") {
  subject = null;
  show(text, "news", action, label);
  timer = setTimeout(() => ($("toast").hidden = true), Math.max(action ? 10_000 : 5000, 60 * text.length));
}

/** An error stays until it is dismissed, or until what it is `about` succeeds. Cancelling is none. */
export function complain(error, about) {
  if (error.name === "AbortError") return;
  subject = error.about ?? about;
  show(error.message, "error");
}

export const prefixed = (words, { name, about, message }) => ({ name, about, message: `${words}: ${message}` });

export function resolved(about) {
  if (subject === about) $("toast").hidden = true;
}
