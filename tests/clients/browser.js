// A page that holds nothing but one React hook, in jsdom.
import { inspect } from "node:util";
import { JSDOM } from "jsdom";
import { createElement, useEffect } from "react";

const PATIENCE_MS = 30_000;

/** Runs `visit` with a new window. It stays until the next, as React and the hooks end their work in timers. */
export async function inBrowser(visit) {
  const { window } = new JSDOM("<!doctype html>", { url: "http://localhost/" });
  Object.assign(globalThis, { window, document: window.document });
  globalThis.navigator ??= window.navigator; // Node has its own from version 21.
  const { createRoot } = await import("react-dom/client");
  const roots = new Set();

  /** Renders a hook. `page.now` is what it last returned, and `page.renders` all that it has. */
  async function open(useHook) {
    const root = createRoot(window.document.createElement("div"));
    const page = {
      renders: [],
      get now() {
        return page.renders.at(-1);
      },
      async until(isSo) {
        const deadline = Date.now() + PATIENCE_MS;
        while (!(page.now && isSo(page.now))) {
          if (Date.now() > deadline) {
            const { stream, ...shown } = page.now ?? {};
            throw new Error(`It never happened: ${isSo}\nThe page shows ${inspect(shown, { depth: 1 })}`);
          }
          await new Promise((resolve) => setTimeout(resolve, 5));
        }
        return page.now;
      },
      close() {
        roots.delete(root);
        root.unmount();
      },
    };
    roots.add(root);
    // Nobody can act on a page before its effects have run. One of the hook's would cancel what was sent.
    function Page() {
      const rendered = useHook();
      useEffect(() => void page.renders.push(rendered));
    }
    root.render(createElement(Page));
    await page.until(() => true);
    return page;
  }

  try {
    return await visit(open);
  } finally {
    for (const root of roots) root.unmount();
  }
}
