// The entry point. Input handlers only change the state, and the listeners here do the rest.

import { selectFace } from "./actions.js";
import { connectToServer } from "./api.js";
import { renderCanvases } from "./canvases.js";
import { bindControls, bindFileInput } from "./controls.js";
import { bindKeys } from "./keys.js";
import { bindPointer } from "./pointer.js";
import { state, subscribe, update } from "./state.js";
import { restoreState, saveState } from "./storage.js";
import { syncFit, syncFrames } from "./sync.js";
import { syncTasks } from "./tasks.js";
import { renderControls, renderStatus } from "./ui.js";

subscribe(renderStatus);
bindFileInput();
await connectToServer();
await restoreState();
if (!state.steps.length) selectFace({ seed: 0 }, null);

bindControls();
bindKeys();
bindPointer();
const saveUnlessTurning = () => state.isTurning || saveState();
[syncFrames, syncFit, syncTasks, renderControls, renderCanvases, saveUnlessTurning].forEach(subscribe);
for (const element of document.querySelectorAll("[inert]")) element.removeAttribute("inert");
update({});
