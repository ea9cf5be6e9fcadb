// Cropping and rotating an upload. state/drawing.js describes a `cut`.

import { $, blankCanvas, showDialog } from "../dom.js";

const WHOLE = [0, 0, 1, 1];
export const UNCUT = { turns: 0, box: WHOLE };
const LEAST = 0.03; // a smaller drag was a click
const SHOWN_SIDE = 1024;
const SENT_SIDE = 2048;

async function decode(file) {
  return createImageBitmap(file).catch(() => {
    throw new Error("this browser cannot show it, so save it as a JPEG first");
  });
}

function apply(image, { turns, box: [left, top, right, bottom] }, longest) {
  const [width, height] = turns % 2 ? [image.height, image.width] : [image.width, image.height];
  const size = [width * (right - left), height * (bottom - top)];
  const scale = Math.min(1, longest / Math.max(...size));
  const context = blankCanvas(...size.map((side) => Math.max(1, Math.round(side * scale))));
  context.scale(scale, scale);
  context.translate(Math.round(width * -left) + width / 2, Math.round(height * -top) + height / 2);
  context.rotate((turns * Math.PI) / 2);
  context.drawImage(image, -image.width / 2, -image.height / 2);
  return context.canvas;
}

/** The part of the file that is kept, as a file again. */
export async function cutOut(file, cut) {
  if (!cut) return file;
  const canvas = apply(await decode(file), cut, SENT_SIDE);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

/** The same part as a data URL, small enough to go with every live frame. */
export async function asPaint(file, cut = UNCUT) {
  return apply(await decode(file), cut, SHOWN_SIDE).toDataURL("image/png");
}

/** Resolves to the cut that the user chose, or to null. */
export async function chooseCut(file, { turns, box } = UNCUT) {
  const image = await decode(file);
  const photo = $("photo");
  const keep = (part) => {
    box = part;
    $("kept").style.inset = [box[1], 1 - box[2], 1 - box[3], box[0]].map((share) => `${100 * share}%`).join(" ");
  };
  const draw = () => {
    const turned = apply(image, { turns, box: WHOLE }, SHOWN_SIDE);
    Object.assign(photo, { width: turned.width, height: turned.height }).getContext("2d").drawImage(turned, 0, 0);
    photo.parentElement.style.setProperty("--ratio", turned.width / turned.height);
  };
  const locate = ({ clientX, clientY }) => {
    const { x, y, width, height } = photo.getBoundingClientRect();
    return [(clientX - x) / width, (clientY - y) / height].map((share) => Math.min(1, Math.max(0, share)));
  };

  photo.onpointerdown = (event) => {
    const [x0, y0] = locate(event);
    photo.setPointerCapture(event.pointerId);
    photo.onpointermove = (event) => {
      const [x, y] = locate(event);
      if (Math.min(Math.abs(x - x0), Math.abs(y - y0)) > LEAST) keep([Math.min(x0, x), Math.min(y0, y), Math.max(x0, x), Math.max(y0, y)]);
    };
  };
  photo.onlostpointercapture = () => (photo.onpointermove = null);
  $("uncrop").onclick = () => keep(WHOLE);
  $("rotate").onclick = () => {
    turns = (turns + 1) % 4;
    keep([1 - box[3], box[0], 1 - box[1], box[2]]);
    draw();
  };
  keep(box);
  draw();
  return (await showDialog($("cropper"))) ? { turns, box } : null;
}
