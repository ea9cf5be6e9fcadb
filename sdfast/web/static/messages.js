// The toast that carries errors and news.

import { $ } from "./dom.js";

let timer;
let subject;

function show(text, kind, undo) {
  clearTimeout(timer);
  $("message").textContent = text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");
  Object.assign($("toast"), { className: kind, hidden: false });
  $("take-back").hidden = !undo;
  $("take-back").onclick = () => {
    $("toast").hidden = true;
    undo();
  };
  $("dismiss").onclick = () => ($("toast").hidden = true);
}

/** With `undo`, the news offers to take back what was done. */
export function tell(text, undo) {
  subject = null;
  show(text, "news", undo);
  timer = setTimeout(() => ($("toast").hidden = true), Math.max(5000, 60 * text.length));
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
