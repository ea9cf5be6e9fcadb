// Going on from the shown picture: restoring it, painting on it, varying, extending and enlarging it.

import { prepare } from "../canvas/layer.js";
import { $, toDataURL } from "../dom.js";
import { keeping } from "../state/drawing.js";
import { marginsOf, PLANS, SIDES } from "../state/edits.js";

/** Whether the shown picture can be worked on now. */
export const isReady = ({ shown, waiting }) => Boolean(shown?.png) && !waiting.some((kind) => kind in PLANS);

export function connectRetouch(workspace, renderer) {
  $("restore").onclick = async () => {
    const { id, recipe } = workspace.state.shown;
    workspace.choose(id);
    await prepare(recipe.steps);
    if (workspace.state.shown?.id === id) workspace.restore();
  };
  $("keep").onclick = async () => {
    const { id, png, size, recipe } = workspace.state.shown;
    workspace.choose(id);
    const paint = keeping(await toDataURL(png), size, recipe.size);
    await prepare([paint, ...recipe.steps]);
    if (workspace.state.shown?.id === id) workspace.keep(paint);
  };
  for (const kind of ["vary", "enlarge", "extend"]) $(kind).onclick = () => renderer.edit(kind);
  for (const [kind, open] of [["mask", workspace.openMask], ["extend", workspace.openExtend]]) {
    $(`start-${kind}`).onclick = () => {
      open();
      $(`${kind}-bar`).scrollIntoView({ block: "nearest" }); // on a phone, the picture grows past the fold
    };
    $(`end-${kind}`).onclick = () => workspace.closeRetouch();
  }
  document.addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing && !document.querySelector("dialog[open]")) workspace.closeRetouch();
  });
  workspace.watch(
    (state) => [isReady(state), Math.max(...(state.shown?.size ?? [])) >= state.setup.limits.side],
    (ready, largest) => {
      for (const name of ["keep", "start-mask", "vary", "start-extend"]) $(name).disabled = !ready;
      $("enlarge").disabled = !ready || largest;
    },
  );
  connectExtend(workspace);
}

/** While the sides are chosen, the picture shrinks to its place in the larger one. */
function connectExtend(workspace) {
  for (const side of SIDES) {
    $(`extend-${side}`).onclick = () => {
      const sides = workspace.state.settings.extend_sides;
      workspace.set({ extend_sides: SIDES.filter((other) => sides.includes(other) !== (other === side)) });
    };
  }
  $("extend-share").onchange = () => workspace.set({ extend_share: Number($("extend-share").value) });
  workspace.watch(
    (state) => [state.extending && state.shown, state.settings, isReady(state)],
    (picture, { extend_sides, extend_share }, ready) => {
      $("extend-bar").hidden = $("margins").hidden = !picture;
      $("result").classList.toggle("extending", Boolean(picture));
      if (!picture) return;
      for (const side of SIDES) $(`extend-${side}`).ariaPressed = extend_sides.includes(side);
      $("extend-share").value = extend_share;
      const { left, top, right, bottom } = marginsOf(workspace.state);
      const [width, height] = [picture.size[0] + left + right, picture.size[1] + top + bottom];
      $("extend").disabled = !ready || left + top + right + bottom === 0;
      $("extended-size").textContent = `${width}×${height}`;
      $("margins").style.setProperty("--ratio", width / height);
      const place = { left: left / width, top: top / height, width: picture.size[0] / width, height: picture.size[1] / height };
      for (const [name, share] of Object.entries(place)) $("inside").style[name] = `${100 * share}%`;
      $("inside").src = $("picture").src;
    },
  );
}
