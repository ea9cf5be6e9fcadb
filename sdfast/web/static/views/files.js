// Drawings from elsewhere: examples, and files that are chosen, dropped or pasted. A file may be a reference too.

import { prepare } from "../canvas/layer.js";
import { enlargeLines, inverted } from "../canvas/pixels.js";
import { $, blankCanvas, loadImage, make, shapeOf } from "../dom.js";
import { address, ask } from "../server.js";
import { keeping, recutting, stepsOf, UNIT } from "../state/drawing.js";
import { choiceOf, KEEPING } from "../state/recipes.js";
import { asPaint, chooseCut, cutOut, UNCUT } from "./cropper.js";
import { prepared } from "./paper.js";

const isForReference = (element) => $("reference-place").contains(element);
const measure = async (image) => shapeOf(await loadImage(image));

/** The step that puts black-on-white lines on the canvas, which takes their size. */
const placing = async (image) => ({ layer: "lines", image, size: await measure(image) });

export function connectExamples(workspace) {
  for (const [name, prompts] of Object.entries(workspace.state.setup.examples)) {
    const image = make("img", { src: address(`examples/${name}.png`), alt: name, draggable: false });
    // A copy, since a stored drawing must not depend on the server's files.
    const onclick = async () => workspace.takeExample(await prepared(await placing(await copyOf(image))), prompts);
    $("examples").append(make("button", { onclick, title: name }, image));
  }
}

async function copyOf(image) {
  await image.decode();
  const context = blankCanvas(...shapeOf(image));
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

/** What `dropPicture` takes, from the server's reading of a file that has settings. */
async function recalled({ settings: now, setup }, file, { sketch, paint, settings, notices, picture, ...names }) {
  const choice = choiceOf(names);
  if (!picture) return { settings, choice, notices };
  const lines = sketch && (await prepared(await restoring(sketch, settings.size ?? now.size, setup.limits.side)));
  const size = lines?.size ?? picture.size;
  const steps = [lines, paint && keeping(paint, await measure(paint), size)].filter(Boolean);
  await prepare(steps);
  if (paint) settings = { ...settings, denoise: Math.min(settings.denoise, KEEPING), keep_colours: false };
  const control = sketch && inverted(await loadImage(sketch));
  const png = new Blob([file], { type: `image/${picture.format}` });
  return { steps, size, settings, choice, notices, picture: { ...picture, seed: settings.seed, steps: settings.steps, notices: [], png, control } };
}

export function connectUploads(workspace) {
  const { limits } = workspace.state.setup;
  const shownImage = () => stepsOf(workspace.state.drawing).findLast((step) => step.image && step.layer === "lines");
  const shownUpload = () => shownImage()?.upload;
  workspace.watch(() => [Boolean(shownUpload())], (uploaded) => ($("crop").hidden = $("underlay").hidden = !uploaded));

  let latest; // of several files on their way, the last one counts
  $("stop-reading").onclick = () => latest.abort();

  async function attempt(file, work) {
    latest?.abort();
    const controller = (latest = new AbortController());
    workspace.reading(file.name);
    try {
      await work(controller.signal);
    } catch (error) {
      if (!controller.signal.aborted) workspace.fail({ ...error, fields: undefined, message: `Cannot use ${file.name}: ${error.message}` }, "file");
    }
    if (latest === controller) workspace.reading(null);
  }

  async function read({ file, cut, ink }, signal) {
    const found = await ask(`upload?ink=${ink}`, await cutOut(file, cut), { signal });
    if (found.blank && !found.picture) workspace.tell(`No strokes were found in ${file.name}`);
    return found;
  }

  /** `place` is the element that the file was given to. */
  function take(file, place) {
    if (!file) return;
    attempt(file, async (signal) => {
      if (file.size > limits.upload_mb * 2 ** 20) throw new Error(`it is larger than the limit of ${limits.upload_mb} MB`);
      if (isForReference(place)) return workspace.set(await ask("reference", file, { signal }));
      // A copy, since the browser's own reads from a file that may be moved or changed.
      const upload = { file: new File([await file.arrayBuffer()], file.name), ink: workspace.state.settings.ink };
      const found = await read(upload, signal);
      if (found.settings) return workspace.dropPicture(await recalled(workspace.state, upload.file, found));
      return workspace.addStep(await prepared({ ...(await placing(found.sketch)), wipes: true, upload }));
    });
  }

  // An upload is read again under what has been drawn on it, and no other setting changes.
  $("ink").addEventListener("change", () => {
    const earlier = shownUpload();
    if (!earlier) return;
    attempt(earlier.file, async (signal) => {
      const upload = { ...earlier, ink: workspace.state.settings.ink };
      const step = await prepared({ layer: "lines", image: (await read(upload, signal)).sketch, upload });
      if (shownUpload() === earlier) workspace.readAgain(step, earlier.ink);
    });
  });
  $("crop").onclick = () => {
    const { upload: earlier, image } = shownImage();
    attempt(earlier.file, async (signal) => {
      const upload = { ...earlier, cut: await chooseCut(earlier.file, earlier.cut) };
      if (!upload.cut) return;
      const lines = await placing((await read(upload, signal)).sketch);
      const moves = recutting({ ...(earlier.cut ?? UNCUT), size: await measure(image) }, { ...upload.cut, size: lines.size });
      const step = await prepared({ ...lines, moves, upload });
      if (shownUpload() === earlier) workspace.addStep(step);
    });
  };
  $("underlay").onclick = () => {
    const { upload, image: lines } = shownImage();
    attempt(upload.file, async () => {
      const image = await asPaint(upload.file, upload.cut);
      const step = await prepared(keeping(image, await measure(image), await measure(lines)));
      if (shownUpload() === upload) workspace.addStep(step, { denoise: Math.min(KEEPING, workspace.state.settings.denoise) });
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
