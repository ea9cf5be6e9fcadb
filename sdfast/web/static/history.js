// The pictures that were made in this browser. Each is plain data: its `png`, `control` map and `recipe`, and the
// server's details. retouch.js describes the `edit` that some have.

import { alike, firstStep } from "./desk.js";
import { $, make, newId, toBlob } from "./dom.js";
import { tell } from "./messages.js";
import { lookAlike } from "./pixels.js";
import { marks } from "./sketch.js";

const MOST_PICTURES = 500;
const SAME_LOOK =
  "Another seed gave almost the same picture: the drawing and the prompt leave this model little to choose. " +
  "For variety, leave a colour or another detail out of the prompt, or lower Control strength.";

/** Says `change` when pictures come or go, with those `added` and `gone` in `detail`. */
export class History extends EventTarget {
  pictures = []; // the newest first
  #thumbnails = new Map();
  #current;
  #told = new Set(); // notices

  constructor(viewer) {
    super();
    this.viewer = viewer;
    viewer.addEventListener("show", () => {
      this.#current?.removeAttribute("aria-current");
      this.#current = this.#thumbnails.get(viewer.shown);
      this.#current?.setAttribute("aria-current", "true");
    });
    $("remove").onclick = () => this.#remove(viewer.shown);
  }

  resume(pictures, shownId) {
    this.#prepend(pictures);
    this.viewer.show(pictures.find(({ id }) => id === shownId) ?? null);
  }

  /** Takes the PNGs of one job. The live pictures of a drawing share one place, until Generate adds to it. */
  async add(pngs, job, signal) {
    const id = newId();
    const pictures = (await Promise.all(pngs.map(toBlob))).map((png, index) => {
      const seed = String(BigInt(job.seed) + BigInt(index));
      const recipe = job.edit ? job.recipe : { ...job.recipe, settings: { ...job.recipe.settings, seed, count: 1 } };
      return { ...job, id: `${id}-${99 - index}`, seed, png, recipe };
    });
    const [first, second = this.pictures[0]] = pictures;
    const differInSeed = second && !job.edit && !second.edit && second.seed !== first.seed && alike(first.recipe, second.recipe, "seed");
    if (differInSeed && !marks(job.recipe.steps, "paint") && (await lookAlike(first.png, second.png))) {
      for (const picture of pictures) picture.notices = [...job.notices, SAME_LOOK];
    }
    signal.throwIfAborted();
    const last = this.pictures[0];
    const replaced = this.pictures.splice(0, job.live && last?.live && firstStep(last.recipe) === firstStep(job.recipe) ? 1 : 0);
    this.#prepend(pictures);
    $("gallery").scrollLeft = 0;
    this.viewer.show(first);
    this.#announce(first.notices);
    this.#changed(pictures, [...replaced, ...this.pictures.splice(MOST_PICTURES)]);
  }

  /** Shows a picture, which returns to the history if it had left. */
  bringBack(picture) {
    const present = this.pictures.find(({ id }) => id === picture.id);
    if (!present) this.#prepend([picture]);
    this.viewer.show(present ?? picture);
    if (!present) this.#changed([picture], []);
  }

  /** Their place under the strip is often below the fold, so each is said once where it cannot be missed. */
  #announce(notices) {
    const news = notices.filter((notice) => !this.#told.has(notice));
    for (const notice of news) this.#told.add(notice);
    if (news.length) tell(news.join(" "));
  }

  #remove(picture) {
    const index = this.pictures.indexOf(picture);
    this.#changed([], this.pictures.splice(index, 1));
    this.viewer.show(this.pictures[index] ?? this.pictures.at(-1) ?? null);
    tell("The picture is deleted", () => this.bringBack(picture));
  }

  #prepend(pictures) {
    this.pictures.unshift(...pictures);
    $("gallery").prepend(...pictures.map((picture) => this.#thumbnail(picture)));
  }

  #thumbnail(picture) {
    picture.url = URL.createObjectURL(picture.png);
    const image = make("img", { loading: "lazy", decoding: "async", src: picture.url, alt: `Seed ${picture.seed}`, draggable: false });
    const onclick = () => this.viewer.show(picture);
    const button = make("button", { className: picture.live ? "live" : "", title: picture.recipe.settings.prompt, onclick }, image);
    this.#thumbnails.set(picture, button);
    return button;
  }

  #changed(added, gone) {
    for (const picture of gone) {
      this.#thumbnails.get(picture).remove();
      this.#thumbnails.delete(picture);
      URL.revokeObjectURL(picture.url);
    }
    this.dispatchEvent(new CustomEvent("change", { detail: { added, gone } }));
  }
}
