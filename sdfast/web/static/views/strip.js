// The newest pictures, as thumbnails under the shown one. History has them all.

import { $, make, releaseUrl, urlOf } from "../dom.js";

const MOST = 40;

export const thumbnailOf = ({ png, seed }) => make("img", { loading: "lazy", decoding: "async", src: urlOf(png), alt: `Seed ${seed}`, draggable: false });

export function connectStrip(workspace) {
  let [buttons, pngs] = [new Map(), new Set()];
  const buttonFor = (picture) => make("button", { title: picture.recipe.settings.prompt, onclick: () => workspace.choose(picture.id) }, thumbnailOf(picture));
  workspace.watch(
    ({ pictures }) => [pictures],
    (pictures) => {
      const newest = pictures.slice(0, MOST);
      if (!buttons.has(newest[0]?.id)) $("gallery").scrollLeft = 0;
      for (const [id, button] of buttons) if (!newest.some((picture) => picture.id === id)) button.remove();
      buttons = new Map(newest.map((picture) => [picture.id, buttons.get(picture.id) ?? buttonFor(picture)]));
      newest.forEach(({ id, live, starred }, place) => {
        const [button, there] = [buttons.get(id), $("gallery").children[place]];
        button.className = [live && "live", starred && "starred"].filter(Boolean).join(" ");
        if (button !== there) $("gallery").insertBefore(button, there ?? null); // the others stay, and keep the focus
      });
      $("open-history").hidden = !pictures.length;

      const present = new Set(pictures.map(({ png }) => png));
      for (const png of pngs) if (!present.has(png)) releaseUrl(png);
      pngs = present;
    },
  );
  workspace.watch(
    ({ shown, pictures }) => [shown?.id, pictures],
    (shownId) => buttons.forEach((button, id) => (button.ariaCurrent = id === shownId || null)),
  );
}
