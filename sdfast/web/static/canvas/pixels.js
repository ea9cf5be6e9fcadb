// Small jobs on an image's pixels.

import { blankCanvas } from "../dom.js";

const GLANCE = 24; // pixels a side
const BARELY = 4; // levels of 255, on average
const SMOOTHING = 16; // passes along an outline

function scaled(image, width, height) {
  const context = blankCanvas(width, height);
  context.drawImage(image, 0, 0, width, height);
  return context.getImageData(0, 0, width, height);
}

export async function lookAlike(...pngs) {
  const images = await Promise.all(pngs.map((png) => createImageBitmap(png)));
  const [a, b] = images.map((image) => scaled(image, GLANCE, GLANCE).data);
  return a.reduce((sum, level, i) => sum + Math.abs(level - b[i]), 0) < BARELY * 3 * GLANCE ** 2;
}

/** As a data URL. */
export function inverted(image) {
  const context = blankCanvas(image.naturalWidth, image.naturalHeight);
  context.drawImage(image, 0, 0);
  Object.assign(context, { globalCompositeOperation: "difference", fillStyle: "#fff" });
  context.fillRect(0, 0, image.naturalWidth, image.naturalHeight);
  return context.canvas.toDataURL("image/png");
}

/** The colour of an image or a canvas under the pointer, as `#rrggbb`; null where it is clear. */
export function colourAt(image, { clientX, clientY }) {
  const box = image.getBoundingClientRect();
  const context = blankCanvas(1, 1);
  context.drawImage(image, box.x - clientX, box.y - clientY, box.width, box.height);
  const [red, green, blue, alpha] = context.getImageData(0, 0, 1, 1).data;
  return alpha ? `#${[red, green, blue].map((level) => level.toString(16).padStart(2, "0")).join("")}` : null;
}

/** Black-and-white lines at `factor` times their size and without their stairs, as a data URL. */
export function enlargeLines(image, factor) {
  const { data, width, height } = scaled(image, image.naturalWidth, image.naturalHeight);
  const isInk = (x, y) => x >= 0 && x < width && y >= 0 && y < height && data[4 * (y * width + x)] < 128;
  const context = blankCanvas(width * factor, height * factor);
  context.scale(factor, factor);
  context.fillStyle = "#fff";
  context.fillRect(0, 0, width, height);
  for (const outline of outlines(isInk, width, height)) {
    const points = smoothed(outline);
    context.moveTo(...points[0]);
    for (const point of points) context.lineTo(...point);
  }
  context.fillStyle = "#000";
  context.fill();
  return context.canvas.toDataURL("image/png");
}

/** Walks round each patch of ink and each hole, with the ink to the right. Yields the middles of the pixel edges passed. */
function* outlines(isInk, width, height) {
  const passed = new Uint8Array(width * height); // top edges
  for (let start = 0; start < passed.length; start++) {
    let [x, y, dx, dy] = [start % width, Math.floor(start / width), 1, 0];
    if (passed[start] || !isInk(x, y) || isInk(x, y - 1)) continue;
    const outline = [];
    do {
      if (dx === 1) passed[y * width + x] = 1;
      outline.push([x + 0.5 + dy / 2, y + 0.5 - dx / 2]);
      if (isInk(x + dx + dy, y + dy - dx)) [x, y, dx, dy] = [x + dx + dy, y + dy - dx, dy, -dx];
      else if (isInk(x + dx, y + dy)) [x, y] = [x + dx, y + dy];
      else [dx, dy] = [-dy, dx];
    } while (dx !== 1 || y * width + x !== start);
    yield outline;
  }
}

/** No point moves by more than half a pixel, so corners and dots stay. */
function smoothed(outline) {
  let points = outline;
  for (let pass = 0; pass < Math.min(SMOOTHING, outline.length / 8); pass++) {
    points = points.map((point, i, all) =>
      point.map((here, axis) => {
        const mean = (all.at(i - 1)[axis] + here + all[(i + 1) % all.length][axis]) / 3;
        return Math.min(outline[i][axis] + 0.5, Math.max(outline[i][axis] - 0.5, mean));
      }),
    );
  }
  return points;
}
