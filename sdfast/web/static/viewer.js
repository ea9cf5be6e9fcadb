// The picture or its control map, and what is known about it.

import { $, duration, make, saveAs, setText, toBlob } from "./dom.js";
import { tell } from "./messages.js";

/** Says `show` when it shows another picture. */
export class Viewer extends EventTarget {
  shown = null; // a picture of the history, or a preview, which has no `png` and no `recipe`

  constructor(desk) {
    super();
    $("show-picture").onclick = () => this.#showControl(false);
    $("show-control").onclick = () => this.#showControl(true);
    $("picture").onclick = $("control").onclick = () => $("result").classList.toggle("enlarged");
    $("download").onclick = () => this.#download();
    $("reuse-seed").onclick = () => {
      tell(`The next pictures use seed ${this.shown.seed}`);
      desk.form.set({ seed: this.shown.seed });
    };
  }

  get showsControl() {
    return $("show-control").ariaPressed === "true";
  }

  /** Shows a quick JPEG, which cannot be downloaded. */
  async preview(url, details) {
    this.show({ ...details, url });
    await $("picture").decode().catch(() => {}); // a click in the history may replace it first
  }

  async previewControl(control) {
    if (this.shown) this.show({ ...this.shown, control });
    await $("control").decode().catch(() => {});
  }

  show(picture) {
    this.shown = picture;
    $("download").disabled = $("remove").disabled = $("restore").disabled = !picture?.png;
    $("restore").hidden = !picture;
    setText($("reuse-seed"), picture && `Seed ${picture.seed}`);
    setText($("latency"), picture && duration(picture.milliseconds));
    $("facts").textContent = picture && facts(picture).join(" · ");
    $("notices").replaceChildren(...(picture?.notices ?? []).map((notice) => make("li", {}, notice)));
    if (picture) this.#draw(picture);
    else $("control").removeAttribute("src");
    this.#showControl(this.showsControl);
    this.dispatchEvent(new Event("show"));
  }

  #draw({ url, control, size, backend, milliseconds, timings }) {
    $("picture").src = url;
    if (control) $("control").src = control;
    $("result").style.setProperty("--ratio", size[0] / size[1]);
    $("latency").dataset.milliseconds = milliseconds;
    $("latency").className = backend ? "accelerated" : "";
    $("latency").title = Object.entries(timings).map(([stage, time]) => `${stage} ${duration(time)}`).join(", ");
  }

  #showControl(wanted) {
    $("show-picture").ariaPressed = !wanted;
    $("show-control").ariaPressed = wanted;
    $("download").title = wanted ? "The control map, as a PNG" : "A PNG with its settings: drop it back to restore them";
    $("awaited").hidden = Boolean(this.shown);
    $("control").hidden = !wanted || !$("control").src;
    $("picture").hidden = !this.shown || !$("control").hidden;
  }

  async #download() {
    const { seed, png, control } = this.shown;
    if (this.showsControl) saveAs(`sdfast-${seed}-control.png`, await toBlob(control));
    else saveAs(`sdfast-${seed}.png`, png);
  }
}

function facts({ backend, precision, size, steps }) {
  return [backend ?? "stock", ...(precision === "fast" ? ["fast precision"] : []), size.join("×"), `${steps} steps`];
}
