// Drawings from elsewhere: examples, and files that are chosen, dropped or pasted.

import { $, loadImage, make } from "./dom.js";
import { complain, resolved, tell } from "./messages.js";
import { address, ask } from "./server.js";

export function connectExamples(examples, { sketch, form, models }) {
  // Until the user edits it, a suggested prompt follows the model. One with prompts of its own needs one from the start.
  let suggestions = { ...Object.values(examples)[0], default: "" };
  let suggested = "";
  const suggest = () => form.set({ prompt: (suggested = suggestions[models.current.model] ?? suggestions.default) });
  models.addEventListener("open", () => form.values.prompt === suggested && suggest());

  for (const [name, prompts] of Object.entries(examples)) {
    const src = address(`examples/${name}.png`);
    const onclick = async () => {
      sketch.place(await loadImage(src));
      suggestions = prompts;
      suggest();
    };
    $("examples").append(make("button", { onclick, title: name }, make("img", { src, alt: name, draggable: false })));
  }
}

export function connectUploads(megabytes, { sketch, form, models }) {
  let latest; // the last sketch, to be read again if the ink was guessed wrongly
  sketch.addEventListener("change", () => (latest = null));
  $("ink").addEventListener("change", () => take(latest));

  async function take(file) {
    if (!file) return;
    try {
      if (file.size > megabytes * 2 ** 20) throw new Error(`it is larger than the limit of ${megabytes} MB`);
      const found = await ask(`upload?ink=${form.values.ink}`, file);
      resolved("file");
      if (found.settings) await restore(found);
      if (found.sketch) sketch.place(await loadImage(found.sketch));
      if (found.blank) tell(`No strokes were found in ${file.name}`);
      latest = file;
    } catch (error) {
      complain(new Error(`Cannot use ${file.name}: ${error.message}`), "file");
    }
  }

  async function restore({ settings, model, preset }) {
    const same = model === models.current.model && preset === models.current.preset;
    const offered = models.offers({ model, preset });
    const opened = same || (offered && (await models.open({ model, preset })));
    form.set(settings);
    if (opened || !model) tell("Restored the picture's settings");
    else if (!offered) tell(`Restored the picture's settings, but this server does not have ${[model, preset].filter(Boolean).join(" with ")}`);
  }

  $("upload").onclick = () => $("file").click();
  $("file").onchange = () => {
    take($("file").files[0]);
    $("file").value = ""; // so that choosing the same file again is a change
  };
  document.addEventListener("paste", (event) => {
    const [file] = event.clipboardData.files;
    const isText = event.target.matches?.("textarea, input") && event.clipboardData.types.includes("text/plain");
    if (!file || isText) return;
    event.preventDefault();
    take(file);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      $("studio").classList.toggle("dropping", type === "dragover");
      if (type === "drop") take(event.dataTransfer.files[0]);
    });
  }
}
