// Editing a checkpoint's state or a message, and running a new branch from there.
// A dialog holds on to the checkpoint that it was opened on, and closes when its thread leaves the screen.

import { api } from "./api.js";
import { byId, h } from "./dom.js";
import { codeEditor, dialog, field, select } from "./widgets.js";

/** What was typed into dialogs that closed in that way, for when they are opened again. */
const unfinished = new Map();

export async function editState(thread, step, isOutermost) {
  const state = await thread.attempt(() => api.editable(thread.id, step.checkpoint_id));
  if (!state || thread.isClosed) return;
  const editor = codeEditor(state.text);
  const route = routeChoice(step.follows, isOutermost);
  const run = () =>
    thread.fork({
      checkpoint_id: step.checkpoint_id,
      state: editor.value,
      as_node: route?.value,
      keeps_next: route?.value === "",
    });
  const fields = [field("State", editor), route && field("What runs next", route)];
  const title = `Fork from step ${step.step}`;
  await forkDialog(thread, { title, about: step.checkpoint_id, editor, fields, run });
}

/** An edit counts as one node's, whose edges are followed anew. After a parallel step, that needs a choice. */
function routeChoice(nodes, isOutermost) {
  const same = isOutermost ? [["", "The same as before"]] : [];
  return nodes.length > 1
    ? select([...same, ...nodes.map((node) => [node, `Whatever follows ${node}`])])
    : null;
}

export function editMessage(thread, { place, text }) {
  const { checkpoint_id: checkpointId } = thread.picture;
  const editor = h("textarea", { rows: 4, required: true }, text);
  const run = () => thread.reword({ checkpoint_id: checkpointId, place, text: editor.value });
  const fields = [field("New text", editor)];
  return forkDialog(thread, { title: "Edit this message", about: [place, text], editor, fields, run });
}

async function forkDialog(thread, { title, about, editor, fields, run }) {
  const key = JSON.stringify([thread.id, about]);
  editor.value = unfinished.get(key) ?? editor.value;
  unfinished.delete(key);
  const choices = [...byId("model").options].map((option) => [option.value, option.text]);
  const model = select(choices, thread.model);
  await dialog({
    title,
    text: "The run goes on in a new branch. The one you are on stays as it is.",
    fields: [fields, choices.length > 1 && field("Model for the fork", model)],
    action: "Run fork",
    submit: () => {
      thread.update({ model: model.value });
      return run();
    },
    signal: thread.signal,
  });
  if (thread.isClosed) unfinished.set(key, editor.value);
}
