// Puts the page together: one workspace, the renderer that takes its work to the server, and the views that draw it.

import { orderFor } from "./canvas/order.js";
import { $, toBlob } from "./dom.js";
import { openWorkspace } from "./memory.js";
import * as server from "./server.js";
import { Renderer } from "./state/renderer.js";
import { initialState } from "./state/workspace.js";
import { connectComparison } from "./views/compare.js";
import { connectDownload } from "./views/download.js";
import { connectExamples, connectUploads } from "./views/files.js";
import { connectForm } from "./views/form.js";
import { connectHints } from "./views/hint.js";
import { connectHistory } from "./views/history.js";
import { connectLoras } from "./views/loras.js";
import { connectMask } from "./views/mask.js";
import { connectMenus } from "./views/menus.js";
import { connectMessages } from "./views/messages.js";
import { connectModels, pickInstead } from "./views/models.js";
import { connectPaper } from "./views/paper.js";
import { connectProgress } from "./views/progress.js";
import { connectReference } from "./views/reference.js";
import { connectRetouch } from "./views/retouch.js";
import { connectStrip } from "./views/strip.js";
import { connectTools } from "./views/tools.js";
import { connectViewer, displayed, showsControl } from "./views/viewer.js";

const VIEWS = [
  ...[connectForm, connectModels, connectLoras, connectReference, connectHints, connectMenus],
  ...[connectTools, connectExamples, connectUploads],
  ...[connectViewer, connectRetouch, connectMask, connectStrip, connectHistory, connectDownload],
  ...[connectComparison, connectProgress, connectMessages],
];

export async function start() {
  const setup = await server.fetchSetup();
  const workspace = await openWorkspace(initialState(setup));
  const layersOf = connectPaper(workspace);
  const renderer = new Renderer(workspace, server, {
    // The server sends no control map with a draft.
    orderFor: async (plan, draft) => ({ ...(await orderFor(plan, { layers: layersOf(plan), draft })), draft: draft ? !showsControl() : undefined }),
    toBlob,
    displayed,
    pickInstead: (missing) => pickInstead(workspace.state, missing),
  });
  for (const connect of VIEWS) connect(workspace, renderer);
  server.connection.addEventListener("back", () => workspace.serverIsBack());
  $("logout").hidden = !setup.login;
  $("studio").hidden = false;
  workspace.reopenModel();
  await workspace.until(({ model }) => !model.opening);
  $("studio").dataset.ready = "";
}
