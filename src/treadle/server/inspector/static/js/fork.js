// Editing the state at a checkpoint, and running a new branch from it.

import { api } from "./api.js";
import { byId, h } from "./dom.js";
import { isObject, parseJson, pretty } from "./format.js";
import { mediaOf, messagesIn, textOf } from "./messages.js";
import { withoutBlanks } from "./values.js";
import { codeEditor, dialog, field, select } from "./widgets.js";

const show = (values) => JSON.stringify(values, (_, value) => withoutBlanks(value), 2);

/** The first step to write each message, by the message's id. */
export function stepThatAdded(steps) {
  const written = (step) => messagesIn(step.ran.map((task) => task.update)).map(({ id }) => [id, step]);
  return new Map(
    steps
      .flatMap(written)
      .filter(([id]) => id)
      .reverse(),
  );
}

export async function editState(thread, step) {
  const state = await api
    .state(thread.id, step.checkpoint_id)
    .catch(({ message }) => thread.update({ problem: message }));
  if (!state) return;
  const editor = codeEditor(show(state.values));
  const original = JSON.parse(editor.value);
  const route = routeChoice(step, thread.history.byId.has(step.checkpoint_id));
  const run = () => {
    const values = changes(original, parseJson(editor.value));
    if (values === undefined) return thread.fork(step.checkpoint_id);
    if (route?.value === "") return thread.fork(step.checkpoint_id, { command: { update: values } });
    return thread.editAndFork(step.checkpoint_id, values, route?.value);
  };
  const fields = [field("State", editor), route && field("What runs next", route)];
  await forkDialog(thread, { title: `Fork from step ${step.step}`, fields, run });
}

/** An edit counts as one node's, whose edges are followed anew. After a parallel step, that needs a choice. */
function routeChoice(step, isOutermost) {
  const nodes = [...new Set(step.ran.map((task) => task.node))];
  const same = isOutermost ? [["", "The same as before"]] : [];
  return nodes.length > 1
    ? select([...same, ...nodes.map((node) => [node, `Whatever follows ${node}`])])
    : null;
}

export function editMessage(thread, step, message) {
  const editor = h("textarea", { rows: 4, required: true }, textOf(message));
  const run = async () => {
    const { values } = await api.state(thread.id, step.checkpoint_id);
    const media = mediaOf(message);
    const content = media.length ? [{ type: "text", text: editor.value }, ...media] : editor.value;
    const messages = values.messages.map((each) => (each.id === message.id ? { ...each, content } : each));
    await thread.editAndFork(step.checkpoint_id, { messages: { __overwrite__: messages } });
  };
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

/** The update that turns one state into the other, if they differ. Changed keys bypass their reducers. */
function changes(before, after) {
  if (!isObject(before)) return pretty(before) === pretty(after) ? undefined : { __overwrite__: after };
  if (!isObject(after)) throw new Error("The state must be a JSON object.");
  const removed = Object.keys(before).find((key) => !Object.hasOwn(after, key));
  if (removed)
    throw new Error(`A key cannot be removed. Put "${removed}" back, with an empty value if you like.`);
  const changed = Object.keys(after).filter((key) => pretty(after[key]) !== pretty(before[key]));
  return changed.length
    ? Object.fromEntries(changed.map((key) => [key, { __overwrite__: after[key] }]))
    : undefined;
}
