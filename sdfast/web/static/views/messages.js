// The toast that carries errors and news.

import { $, setText } from "../dom.js";
import { inputOf } from "./form.js";

export function connectMessages(workspace) {
  let timer;
  $("dismiss").onclick = () => workspace.dismiss();
  workspace.watch(
    ({ message }) => [message],
    (message) => {
      clearTimeout(timer);
      $("toast").hidden = !message;
      if (!message) return;
      const { error, about, offer } = message;
      const text = labelled(message);
      $("message").textContent = text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");
      $("toast").className = error ? "error" : "news";
      $("login").hidden = about !== "login";
      setText($("offer"), offer?.label);
      $("offer").onclick = () => {
        workspace.dismiss();
        workspace[offer.transition](...offer.parameters);
      };
      if (!error) timer = setTimeout(workspace.dismiss, Math.max(offer ? 10_000 : 5000, 60 * text.length));
    },
  );
  // The user comes back from the tab in which they logged in.
  $("login").onclick = () => addEventListener("focus", () => workspace.resolve("login"), { once: true });
}

/** With the controls' labels in place of the server's names for them. What stands in quotes is the user's own text. */
function labelled({ text, fields = [] }) {
  const label = (word) => (fields.includes(word) && inputOf(word)?.labels?.[0]?.textContent) || word;
  return text.replace(/\B'[^']*'\B|\w+/g, label);
}
