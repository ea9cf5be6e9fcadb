// The shown picture or its control map, and what is known about it.

import { $, duration, make, setText, urlOf } from "../dom.js";

export const showsControl = () => $("show-control").ariaPressed === "true";

/** Another picture may take its place first, which is no fault. */
export const displayed = () => $(showsControl() ? "control" : "picture").decode().catch(() => {});

/** The files that a picture was made with. A preview has only its model's name. */
export function madeWith({ model, recipe }) {
  const { preset, controlnet, vae } = recipe?.choice ?? {};
  const loras = (recipe?.settings.loras ?? []).map(({ name, strength }) => `${name} ${strength}`);
  return [recipe?.choice.model ?? model, preset, controlnet, vae, ...loras].filter(Boolean);
}

/** One that was dropped on the page has no `backend`, not even stock's null. */
export function facts({ backend, precision, size, steps }) {
  return [backend === null ? "stock" : backend, precision === "fast" && "fast precision", size.join("×"), `${steps} steps`].filter(Boolean);
}

export function connectViewer(workspace) {
  const shown = () => workspace.state.shown;
  $("show-picture").onclick = () => showControl(false, shown());
  $("show-control").onclick = () => showControl(true, shown());
  $("picture").onclick = $("control").onclick = () => $("result").classList.toggle("enlarged");
  $("remove").onclick = ({ detail: clicks }) => clicks > 1 || workspace.remove([shown().id]); // a double click is one act
  $("star").onclick = () => workspace.star([shown().id], !shown().starred);
  $("reuse-seed").onclick = () => {
    const { seed } = shown();
    workspace.set({ seed });
    workspace.tell(`The next pictures use seed ${seed}`);
  };
  workspace.watch((state) => [state.shown], show);
}

function show(picture) {
  for (const name of ["download", "remove", "star", "restore"]) $(name).disabled = !picture?.png;
  $("result").classList.toggle("empty", !picture);
  $("star").ariaPressed = Boolean(picture?.starred);
  $("restore").hidden = !picture;
  setText($("reuse-seed"), picture && `Seed ${picture.seed}`);
  setText($("latency"), picture?.timings && duration(picture.milliseconds));
  $("facts").textContent = $("facts").title = picture ? [...facts(picture), ...madeWith(picture)].join(" · ") : "";
  $("notices").replaceChildren(...(picture?.notices ?? []).map((notice) => make("li", {}, notice)));
  if (picture) draw(picture);
  // A preview comes before its map, and the last map stays until then.
  if (picture?.control) $("control").src = picture.control;
  else if (!picture?.url) $("control").removeAttribute("src");
  showControl(showsControl(), picture);
}

function draw({ url, png, size, backend, milliseconds, timings = {} }) {
  $("picture").src = url ?? urlOf(png);
  $("result").style.setProperty("--ratio", size[0] / size[1]);
  $("latency").dataset.milliseconds = milliseconds;
  $("latency").className = backend ? "accelerated" : "";
  $("latency").title = Object.entries(timings).map(([stage, time]) => `${stage} ${duration(time)}`).join(", ");
}

function showControl(wanted, picture) {
  $("show-picture").ariaPressed = !wanted;
  $("show-control").ariaPressed = wanted;
  $("download").title = wanted ? "The control map, as a PNG" : "";
  $("awaited").hidden = Boolean(picture);
  $("control").hidden = !wanted || !$("control").src;
  $("picture").hidden = !picture || !$("control").hidden;
}
