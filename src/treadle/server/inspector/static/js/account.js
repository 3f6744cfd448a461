// Signing in and out. Either loads the page anew, so nothing of one owner's is left for the next to see.

import { byId, fill, h } from "./dom.js";
import { emptyState, field, form } from "./widgets.js";

const TOKEN_KEY = `treadle-token:${location.pathname}`;

export const token = sessionStorage.getItem(TOKEN_KEY);
export let isSignedOut = false;

/** Put the form for a token in the app's place. */
export function askToSignIn() {
  if (isSignedOut) return;
  isSignedOut = true;
  const input = h("input", {
    type: "password",
    required: true,
    pattern: "\\s*[ -~]+\\s*",
    autocomplete: "off",
  });
  const signIn = () => {
    sessionStorage.setItem(TOKEN_KEY, input.value.trim());
    location.reload();
  };
  const text = token
    ? "The server refused that token. Check it and try again."
    : "It is kept until you close this tab.";
  const asking = form(signIn, field("Bearer token", input), h("button.primary", {}, "Connect"));
  for (const open of document.querySelectorAll("dialog")) open.close();
  byId("app").hidden = true;
  fill(byId("splash"), emptyState("shield", "This server needs a token", text, asking)).hidden = false;
  input.focus();
}

export function signOut() {
  sessionStorage.removeItem(TOKEN_KEY);
  history.replaceState(null, "", location.pathname);
  location.reload();
}
