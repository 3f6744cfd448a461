// The frame around the panes: theme, tabs, shortcuts, and the drawers of a narrow window.

import { byId } from "./dom.js";
import { focusConversation, recoverFocus } from "./focus.js";
import { icon } from "./icons.js";

const THEME_KEY = "treadle-theme";

export function setUpShell() {
  for (const element of document.querySelectorAll("[data-icon]")) {
    element.prepend(icon(element.dataset.icon));
    if (element.ariaLabel) element.title = element.ariaLabel;
  }
  setUpTheme();
  setUpTabs();
  byId("menu").addEventListener("click", () => showDrawer(true));
  byId("scrim").addEventListener("click", () => showDrawer(false));
  byId("sidebar").addEventListener(
    "click",
    ({ target }) => target.closest("a, #new-thread") && showDrawer(false),
  );
  // The drawer would hide whatever else has the focus.
  byId("app").addEventListener("focusin", ({ target }) => target.closest("#sidebar") || showDrawer(false));
  togglesLayout(byId("inspect"), "inspecting");
  togglesLayout(byId("enlarge"), "large-graph");
  byId("skip").addEventListener("click", focusConversation);
  document.addEventListener("keydown", shortcut);
  document.addEventListener("click", ignoreStrayClick, { capture: true });
}

/** The second click of a double click may land on a button that nobody has seen. */
function ignoreStrayClick(event) {
  const pressed = event.target.closest("button");
  const isRepeat = event.detail > 1 && !pressed?.closest("#zoom, #branches");
  if (!pressed || !(isRepeat || pressed.ariaDisabled === "true")) return;
  event.preventDefault();
  event.stopPropagation();
}

function togglesLayout(button, name) {
  button.addEventListener("click", () => {
    button.ariaPressed = String(byId("app").classList.toggle(name));
  });
}

function showDrawer(isShown) {
  byId("app").classList.toggle("drawer-open", isShown);
  byId("menu").ariaExpanded = String(isShown);
  if (isShown) byId("new-thread").focus();
  else if (document.activeElement !== document.body) recoverFocus();
}

function shortcut(event) {
  if (event.key === "Escape") showDrawer(false);
  if (event.key === "Enter" && event.repeat && event.target.closest("button, input")) event.preventDefault();
  if (
    event.ctrlKey ||
    event.metaKey ||
    event.altKey ||
    event.target.closest("input, textarea, select, dialog")
  )
    return;
  if (event.key === "/") {
    showDrawer(true);
    byId("search").focus();
    event.preventDefault();
  }
}

function setUpTheme() {
  const root = document.documentElement;
  root.dataset.theme = localStorage.getItem(THEME_KEY) ?? "";
  byId("theme").addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const chosen = (root.dataset.theme || system) === "dark" ? "light" : "dark";
    root.dataset.theme = chosen === system ? "" : chosen;
    localStorage.setItem(THEME_KEY, root.dataset.theme);
  });
}

function setUpTabs() {
  const tabs = [...byId("tabs").children];
  const choose = (chosen) => {
    for (const tab of tabs) {
      [tab.ariaSelected, tab.tabIndex] = tab === chosen ? ["true", 0] : ["false", -1];
      byId(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
    }
    byId("tabs").dispatchEvent(new Event("change"));
  };
  tabs.forEach((tab, place) => {
    tab.addEventListener("click", () => choose(tab));
    tab.addEventListener("keydown", ({ key }) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (!step) return;
      const next = tabs.at((place + step) % tabs.length);
      choose(next);
      next.focus();
    });
  });
  choose(tabs[0]);
}
