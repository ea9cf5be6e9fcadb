// A job's progress bar, with its Cancel button.

import { make } from "./dom.js";

export class ProgressBar {
  #text = make("span", { role: "status" });
  #bar = make("progress");
  #cancel = make("button", {}, "Cancel");
  #began;

  constructor(element) {
    this.element = element;
    element.append(this.#text, this.#cancel, this.#bar);
  }

  start(doing, cancel) {
    this.#began = performance.now();
    this.element.classList.remove("slim");
    Object.assign(this.#cancel, { hidden: !cancel, onclick: cancel });
    this.update({ doing });
  }

  /** A bare bar, and only if the job turns out slow enough to report. */
  startQuietly() {
    this.element.classList.add("slim");
  }

  update({ doing, done, total }) {
    const seconds = Math.floor((performance.now() - this.#began) / 1000);
    const extent = total ? `${done} of ${total}` : seconds ? `${seconds} s` : null;
    this.#text.textContent = extent ? `${doing} · ${extent}` : doing;
    if (total) this.#bar.value = done / total;
    else this.#bar.removeAttribute("value");
    this.element.hidden = false;
  }

  stop() {
    this.element.hidden = true;
  }
}
