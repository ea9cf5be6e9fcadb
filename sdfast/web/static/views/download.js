// Saving pictures: one as a file, or several as a zip, in the format that the user chooses.

import { $, saveAs, showDialog, toBlob } from "../dom.js";
import { ask } from "../server.js";
import { zip } from "../zip.js";
import { showsControl } from "./viewer.js";

const SUFFIXES = { png: "png", jpeg: "jpg", webp: "webp" };

export function connectDownload(workspace) {
  $("download").onclick = async () => {
    const { shown } = workspace.state;
    if (showsControl() && shown.control) saveAs(`sdfast-${shown.seed}-control.png`, await toBlob(shown.control));
    else download(workspace, [shown]);
  };
}

export async function download(workspace, pictures) {
  const several = pictures.length > 1;
  $("saving-title").textContent = several ? `Download ${pictures.length} pictures as a zip` : "Download";
  const closed = showDialog($("saving"));
  $("saving").querySelector(`[value=${workspace.state.settings.file_format}]`).focus();
  const format = await closed;
  if (!format) return;
  workspace.set({ file_format: format });
  const { file_settings } = workspace.state.settings;
  const [files, digits] = [new Map(), String(pictures.length).length];
  try {
    for (const { png, seed } of [...pictures].reverse()) {
      const number = String(files.size + 1).padStart(digits, "0");
      if (several) workspace.tell(`Packing picture ${files.size + 1} of ${pictures.length}`);
      files.set(`sdfast-${several ? `${number}-` : ""}${seed}.${SUFFIXES[format]}`, await converted(png, format, file_settings));
    }
    if (several) saveAs("sdfast-pictures.zip", await zip(files));
    else saveAs(...files.entries().next().value);
    if (several) workspace.dismiss();
  } catch (error) {
    workspace.fail(error, "download");
  }
}

/** A PNG with its settings is what the history holds, so that needs no server. */
async function converted(file, format, withSettings) {
  if (file.type === `image/${format}` && withSettings) return file;
  return toBlob((await ask(`convert?format=${format}&settings=${withSettings}`, file)).file);
}
