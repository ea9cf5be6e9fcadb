// The whole history as a grid, in which pictures are starred, set side by side, downloaded together and deleted.

import { $, icon, make, showDialog, urlOf } from "../dom.js";
import { kindOf } from "../state/edits.js";
import { download } from "./download.js";
import { thumbnailOf } from "./strip.js";
import { facts, madeWith } from "./viewer.js";

const EDITS = { redo: "redone in part", extend: "extended", enlarge: "enlarged" };

export function connectHistory(workspace) {
  const ticked = new Set(); // ids
  const cards = new Map(); // by id, for as long as the dialog is open
  const pressed = (name) => $(name).ariaPressed === "true";
  const listed = () => workspace.state.pictures.filter(({ starred }) => starred || !pressed("only-starred"));
  const selected = () => listed().filter(({ id }) => ticked.has(id));

  function open(id) {
    workspace.choose(id);
    $("history").close();
  }

  function card(picture) {
    const { id, seed } = picture;
    const tick = make("input", { type: "checkbox", className: "tick", ariaLabel: `Select seed ${seed}` });
    tick.onchange = () => {
      ticked[tick.checked ? "add" : "delete"](id);
      show();
    };
    const star = make("button", { className: "tool star", ariaLabel: `Star seed ${seed}` }, icon("star"));
    star.onclick = () => workspace.star([id], star.ariaPressed !== "true");
    const image = make("button", { className: "image", onclick: () => open(id) }, thumbnailOf(picture));
    return { tick, star, element: make("figure", {}, image, make("label", {}, tick), star, caption(picture)) };
  }

  function show() {
    if (!$("history").open) return;
    const [pictures, chosen] = [listed(), selected()];
    const elements = pictures.map((picture) => {
      if (!cards.has(picture.id)) cards.set(picture.id, card(picture));
      const { tick, star, element } = cards.get(picture.id);
      [tick.checked, star.ariaPressed] = [ticked.has(picture.id), Boolean(picture.starred)];
      return element;
    });
    const { children } = $("grid");
    if (elements.length !== children.length || elements.some((element, i) => element !== children[i])) $("grid").replaceChildren(...elements);

    const count = `${pictures.length} picture${pictures.length === 1 ? "" : "s"}`;
    $("history-count").textContent = chosen.length ? `${chosen.length} of ${count}` : count;
    $("select-all").textContent = chosen.length ? "Select none" : "Select all";
    $("zip").disabled = $("remove-selected").disabled = !chosen.length;
    $("side-by-side").disabled = chosen.length !== 2;
    const paired = pressed("side-by-side") && chosen.length === 2;
    [$("side-by-side").ariaPressed, $("grid").hidden, $("pair").hidden] = [paired, paired, !paired];
    const large = (picture) => make("button", { className: "image", onclick: () => open(picture.id) }, make("img", { src: urlOf(picture.png), alt: `Seed ${picture.seed}` }));
    $("pair").replaceChildren(...(paired ? chosen : []).map((picture) => make("figure", {}, large(picture), caption(picture))));
  }

  for (const name of ["only-starred", "side-by-side"]) {
    $(name).onclick = () => {
      $(name).ariaPressed = !pressed(name);
      show();
    };
  }
  $("select-all").onclick = () => {
    if (selected().length) ticked.clear();
    else for (const { id } of listed()) ticked.add(id);
    show();
  };
  $("zip").onclick = () => download(workspace, selected());
  $("remove-selected").onclick = () => {
    const ids = selected().map(({ id }) => id);
    for (const id of ids) cards.delete(id); // their addresses go with them
    workspace.remove(ids);
  };
  $("close-history").onclick = () => $("history").close();
  $("open-history").onclick = async () => {
    const closed = showDialog($("history"));
    $("history").append($("toast")); // nothing outside a dialog can be pressed, and Undo is there
    show();
    await closed;
    $("studio").append($("toast"));
    for (const collection of [ticked, cards]) collection.clear();
    $("grid").replaceChildren();
  };
  workspace.watch(({ pictures }) => [pictures], show);
}

function caption(picture) {
  const { prompt, variation_strength } = { ...picture.recipe.settings, ...picture.edit?.settings };
  const edit = picture.edit && EDITS[kindOf(picture.edit)];
  const details = [`seed ${picture.seed}`, ...facts(picture), picture.live && "live", edit, variation_strength > 0 && "variation"];
  const lines = [madeWith(picture), details.filter(Boolean)].map((parts) => make("p", { className: "quiet" }, parts.join(" · ")));
  return make("figcaption", {}, make("p", { className: "prompt", title: prompt }, prompt), ...lines);
}
