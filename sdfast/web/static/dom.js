// Small helpers for the page. Text always goes in as text, never as markup.

export const $ = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", new URL(`icons.svg#${name}`, import.meta.url));
  svg.append(use);
  return Object.assign(svg, { ariaHidden: true });
}

export function setText(element, text) {
  element.textContent = text ?? "";
  element.hidden = !text;
}

export async function loadImage(src) {
  const image = make("img", { src });
  await image.decode();
  return image;
}

export function saveAs(name, blob) {
  const href = URL.createObjectURL(blob);
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function duration(milliseconds) {
  if (milliseconds >= 1000) return `${(milliseconds / 1000).toFixed(2)} s`;
  return `${milliseconds.toFixed(milliseconds < 100 ? 1 : 0)} ms`;
}

const urls = new Map(); // by their blobs

export function urlOf(blob) {
  if (!urls.has(blob)) urls.set(blob, URL.createObjectURL(blob));
  return urls.get(blob);
}

/** An address keeps its blob in memory until it is released. */
export function releaseUrl(blob) {
  URL.revokeObjectURL(urls.get(blob));
  urls.delete(blob);
}

export const shapeOf = (image) => [image.naturalWidth, image.naturalHeight];

/** Resolves to the value of the button that closed it, or to "". */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** A canvas's context, in main memory. */
export function blankCanvas(width, height) {
  const context = make("canvas", { width, height }).getContext("2d", { willReadFrequently: true });
  return Object.assign(context, { imageSmoothingQuality: "high" });
}

export const toBlob = async (dataURL) => (await fetch(dataURL)).blob();

export const toDataURL = (blob) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
