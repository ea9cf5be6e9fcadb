// The picture, what is known about it, and the gallery of this visit's pictures.

import { $, duration, make, saveAs, setText } from "./dom.js";

const GALLERY_SIZE = 100;

export class Viewer {
  #entries = []; // the newest first
  #shown = null;

  constructor(onReuseSeed) {
    $("show-picture").onclick = () => this.#showControl(false);
    $("show-control").onclick = () => this.#showControl(true);
    $("reuse-seed").onclick = () => onReuseSeed(this.#shown.seed);
    $("download").onclick = () => saveAs(`sdfast-${this.#shown.seed}.png`, this.#shown.png);
  }

  get empty() {
    return this.#shown === null;
  }

  /** Shows a quick JPEG, which cannot be downloaded. */
  async preview(url, details) {
    this.#show({ ...details, url });
    await $("picture").decode().catch(() => {}); // a click in the gallery may replace it first
  }

  /** Takes the finished PNGs. Live pictures share one place in the gallery, until Generate adds to it. */
  async keep(pngs, control, details, live) {
    const blobs = await Promise.all(pngs.map(async (url) => (await fetch(url)).blob()));
    const entries = blobs.map((png, index) => {
      const entry = { ...details, seed: details.seed + index, png, url: URL.createObjectURL(png), control, live };
      const thumbnail = make("img", { src: entry.url, alt: `Seed ${entry.seed}`, draggable: false, decoding: "async" });
      entry.button = make("button", { className: live ? "live" : "", onclick: () => this.#show(entry) }, thumbnail);
      return entry;
    });
    const replaced = this.#entries.splice(0, live && this.#entries[0]?.live ? 1 : 0, ...entries);
    $("gallery").prepend(...entries.map((entry) => entry.button));
    this.#show(entries[0]);
    for (const entry of [...replaced, ...this.#entries.splice(GALLERY_SIZE)]) {
      entry.button.remove();
      URL.revokeObjectURL(entry.url);
    }
  }

  #show(entry) {
    this.#shown?.button?.removeAttribute("aria-current");
    entry.button?.setAttribute("aria-current", "true");
    this.#shown = entry;
    const { size, steps, backend, timings } = entry;
    $("picture").src = entry.url;
    if (entry.control) $("control").src = entry.control;
    $("picture").parentElement.style.setProperty("--ratio", size[0] / size[1]);
    $("download").disabled = !entry.png;
    $("latency").textContent = duration(entry.milliseconds);
    $("latency").dataset.milliseconds = entry.milliseconds;
    $("latency").className = backend ? "accelerated" : "";
    $("latency").title = Object.entries(timings).map(([stage, time]) => `${stage} ${duration(time)}`).join(", ");
    $("facts").textContent = [backend ?? "stock", size.join("×"), `${steps} steps`].join(" · ");
    setText($("reuse-seed"), `Seed ${entry.seed}`);
    $("notices").replaceChildren(...entry.notices.map((notice) => make("li", {}, notice)));
    this.#showControl($("show-control").ariaPressed === "true");
  }

  #showControl(wanted) {
    $("show-picture").ariaPressed = !wanted;
    $("show-control").ariaPressed = wanted;
    $("awaited").hidden = !this.empty;
    $("control").hidden = !wanted || !$("control").src;
    $("picture").hidden = this.empty || !$("control").hidden;
  }
}
