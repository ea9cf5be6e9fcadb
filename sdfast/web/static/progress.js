// A job's progress bar, with its Cancel button.

import { make } from "./dom.js";

const QUIET_MS = 1500;

export class ProgressBar {
  #text = make("span", { role: "status" });
  #bar = make("progress");
  #cancel = make("button", {}, "Cancel");
  #began;
  #quietUntil;

  constructor(element) {
    this.element = element;
    element.append(this.#text, this.#cancel, this.#bar);
  }

  start(doing, cancel) {
    this.startQuietly(cancel, 0);
    this.update({ doing });
  }

  /** Nothing until the job is slow enough to report, then a bare bar, and after a while its words and Cancel. */
  startQuietly(cancel, milliseconds = QUIET_MS) {
    this.#began = performance.now();
    this.#quietUntil = this.#began + milliseconds;
    this.#cancel.onclick = cancel;
  }

  update({ doing, done, total }) {
    const seconds = Math.floor((performance.now() - this.#began) / 1000);
    const extent = total ? `${done} of ${total}` : seconds ? `${seconds} s` : null;
    this.#text.textContent = extent ? `${doing} · ${extent}` : doing;
    if (total) this.#bar.value = done / total;
    else this.#bar.removeAttribute("value");
    this.element.classList.toggle("slim", performance.now() < this.#quietUntil);
    this.element.hidden = false;
  }

  stop() {
    this.element.hidden = true;
  }
}
