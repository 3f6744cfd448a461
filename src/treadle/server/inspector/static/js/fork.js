// Editing a checkpoint's state or a message, and running a new branch from there.
// A dialog holds on to the thread and the checkpoint that it was opened on.

import { api } from "./api.js";
import { byId, h } from "./dom.js";
import { codeEditor, dialog, field, select } from "./widgets.js";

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
  await forkDialog(thread, { title: `Fork from step ${step.step}`, fields, run });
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
  return forkDialog(thread, { title: "Edit this message", fields: [field("New text", editor)], run });
}

function forkDialog(thread, { title, fields, run }) {
  const choices = [...byId("model").options].map((option) => [option.value, option.text]);
  const model = select(choices, thread.model);
  return dialog({
    title,
    text: "The run goes on in a new branch. The one you are on stays as it is.",
    fields: [fields, choices.length > 1 && field("Model for the fork", model)],
    action: "Run fork",
    submit: () => {
      thread.update({ model: model.value });
      return run();
    },
  });
}
