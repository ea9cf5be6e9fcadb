// Drawings from elsewhere: examples, and files that are chosen, dropped or pasted. A file may be a reference too.

import { asPaint, chooseCut, cutOut } from "./cropper.js";
import { $, blankCanvas, loadImage, make, newId } from "./dom.js";
import { UNIT } from "./layer.js";
import { complain, prefixed, resolved, tell } from "./messages.js";
import { enlargeLines } from "./pixels.js";
import { address, ask } from "./server.js";
import { keeping, KEEPING } from "./sketch.js";

const isForReference = (element) => $("reference-place").contains(element);
const sizeOf = (image) => [image.naturalWidth, image.naturalHeight];

/** The step that puts black-on-white lines on the canvas, which takes their size. */
const placing = async (image) => ({ layer: "lines", image, size: sizeOf(await loadImage(image)) });

export function connectExamples(examples, desk) {
  for (const [name, prompts] of Object.entries(examples)) {
    const image = make("img", { src: address(`examples/${name}.png`), alt: name, draggable: false });
    const onclick = async () => {
      const step = await placing(await copyOf(image)); // a stored drawing must not depend on the server's files
      const suggestion = desk.models.suggest(prompts);
      await desk.add({ ...step, wipes: true }, suggestion);
      if (!suggestion.prompt) tell("Your prompt is kept. Empty it first to get an example's own");
    };
    $("examples").append(make("button", { onclick, title: name }, image));
  }
}

async function copyOf(image) {
  await image.decode();
  const context = blankCanvas(...sizeOf(image));
  context.drawImage(image, 0, 0);
  return context.canvas.toDataURL("image/png");
}

/** The step for a picture's control map. One that is coarser than the canvas is smoothed, and kept as it was too. */
async function restoring(map, resolution, longestSide) {
  const step = await placing(map);
  const scale = Math.min(Math.ceil(UNIT / Math.min(...step.size)), Math.floor(longestSide / Math.max(...step.size)));
  if (scale <= 1) return step;
  const size = step.size.map((side) => side * scale);
  return { ...step, size, image: enlargeLines(await loadImage(map), 2 * scale), exact: { image: map, resolution, canvas: size } };
}

/** The step that has a picture as the paint, under its `lines` if it has any. */
async function painted(picture, lines) {
  const size = lines?.size ?? sizeOf(await loadImage(picture));
  return { size, steps: [await keeping(picture, size), ...(lines ? [{ ...lines, id: newId() }] : [])] };
}

export function connectUploads(limits, desk) {
  const { sketch, form } = desk;
  const shownImage = () => sketch.steps.findLast((step) => step.image && step.layer === "lines");
  const shownUpload = () => shownImage()?.upload;
  sketch.addEventListener("change", () => sketch.penIsDown || ($("crop").hidden = $("underlay").hidden = !shownUpload()));

  async function attempt(file, work) {
    try {
      await work();
      resolved("file");
    } catch (error) {
      complain(prefixed(`Cannot use ${file.name}`, error), "file");
    }
  }

  let latest; // of several files on their way, the last one counts
  async function read({ file, cut, ink }) {
    latest?.abort();
    const { signal } = (latest = new AbortController());
    const found = await ask(`upload?ink=${ink}`, await cutOut(file, cut), { signal });
    if (found.blank) tell(`No strokes were found in ${file.name}`);
    return found;
  }

  /** `place` is the element that the file was given to. */
  function take(file, place) {
    if (!file) return;
    attempt(file, async () => {
      if (file.size > limits.upload_mb * 2 ** 20) throw new Error(`it is larger than the limit of ${limits.upload_mb} MB`);
      if (isForReference(place)) return form.set(await ask("reference", file));
      // A copy, since the browser's own reads from a file that may be moved or changed.
      const upload = { file: new File([await file.arrayBuffer()], file.name), ink: form.values.ink };
      const { sketch: lines, paint, settings, model = null, preset = null, notices } = await read(upload);
      if (!settings) return sketch.add({ ...(await placing(lines)), wipes: true, upload });
      let step = lines && (await restoring(lines, settings.size ?? form.values.size, limits.side));
      if (paint) {
        step = await painted(paint, step);
        settings.denoise = Math.min(settings.denoise, KEEPING);
      }
      return desk.restore(step ? { ...step, wipes: true } : {}, settings, { model, preset }, notices);
    });
  }

  // An upload is read again under what has been drawn on it, and no setting changes.
  $("ink").addEventListener("change", () => {
    const [earlier, { ink }] = [shownUpload(), form.values];
    if (!earlier) return;
    attempt(earlier.file, async () => {
      const upload = { ...earlier, ink };
      const { sketch: image } = await read(upload);
      const change = { before: { ink: earlier.ink }, after: { ink } };
      if (shownUpload() === earlier) await sketch.add({ layer: "lines", image, upload, change });
    });
  });
  $("crop").onclick = () => {
    const earlier = shownUpload();
    attempt(earlier.file, async () => {
      const upload = { ...earlier, cut: await chooseCut(earlier.file, earlier.cut) };
      if (!upload.cut) return;
      const step = await placing((await read(upload)).sketch);
      if (shownUpload() === earlier) await sketch.add({ ...step, upload });
    });
  };
  $("underlay").onclick = () => {
    const { upload, image: lines } = shownImage();
    attempt(upload.file, async () => {
      const step = await keeping(await asPaint(upload.file, upload.cut), sizeOf(await loadImage(lines)));
      if (shownUpload() === upload) await desk.add(step, { denoise: Math.min(KEEPING, form.values.denoise) });
    });
  };

  for (const [button, input] of [[$("upload"), $("file")], [$("reference"), $("reference-file")]]) {
    button.onclick = () => input.click();
    input.onchange = () => {
      take(input.files[0], input);
      input.value = ""; // so that choosing the same file again is a change
    };
  }
  document.addEventListener("paste", (event) => {
    const [file] = event.clipboardData.files;
    const isText = event.target.matches?.("textarea, input") && event.clipboardData.types.includes("text/plain");
    if (!file || isText) return;
    event.preventDefault();
    take(file, document.activeElement);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      $("studio").dataset.dropping = type !== "dragover" ? "" : isForReference(event.target) ? "reference" : "drawing";
      if (type === "drop") take(event.dataTransfer.files[0], event.target);
    });
  }
}
