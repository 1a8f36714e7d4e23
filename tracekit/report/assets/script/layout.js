// What the reader does with the page's frame: the bar of sections, folds, tabs, and the buttons that copy code.

import { Keys } from "./address.js";
import { element } from "./dom.js";

// The current section is the last one that starts above this share of the window's height.
const READING_LINE = 0.35;
const COPIED_MS = 2000;

export function scrollToSection(address) {
  document.getElementById(address.text("section"))?.scrollIntoView();
}

export function followSections(address) {
  const links = [...document.querySelectorAll("nav a")];
  const sectionOf = (link) => document.querySelector(link.hash);
  const markCurrent = () => {
    const begun = links.filter((link) => sectionOf(link).getBoundingClientRect().top < READING_LINE * innerHeight);
    // The last sections may be too short to reach that line. At the end, the one that was asked for is current.
    const isAtTheEnd = scrollY > 0 && scrollY + innerHeight >= document.documentElement.scrollHeight - 1;
    const asked = links.slice(begun.length - 1).find(({ hash }) => hash === `#${address.text("section")}`);
    const current = isAtTheEnd ? (asked ?? links.at(-1)) : (begun.at(-1) ?? links[0]);
    for (const link of links) link.ariaCurrent = link === current ? "true" : null;
  };
  addEventListener("scroll", markCurrent, { passive: true });
  address.watch(markCurrent);
  for (const link of links) {
    // The link itself would replace all that follows the #, and lose the view. It changes only the section instead.
    link.onclick = (event) => {
      event.preventDefault();
      address.change({ section: link.hash.slice(1) });
      sectionOf(link).focus({ preventScroll: true });
      scrollToSection(address);
    };
  }
}

export function keepFoldsInAddress(address) {
  const folds = [...document.querySelectorAll("[data-fold]")];
  const isAskedFor = (fold) => (address.text("open") ?? "").split(" ").includes(fold.dataset.fold);
  address.watch(() => {
    for (const fold of folds) fold.open = isAskedFor(fold);
  });
  for (const fold of folds) {
    // A search of the page opens a fold too, so this listens for the change and not for a click.
    fold.ontoggle = () => {
      if (fold.open === isAskedFor(fold)) return;
      const names = folds.filter(({ open }) => open).map(({ dataset }) => dataset.fold);
      address.change({ section: fold.closest(".panel, section").id, open: names.join(" ") || null });
    };
  }
}

export function keepTabsInAddress(address) {
  for (const list of document.querySelectorAll("[role=tablist]")) {
    const keys = new Keys(address, list, `${list.closest(".panel").id}.`);
    const tabs = [...list.children];
    const nameOf = (tab) => tab.getAttribute("aria-controls");
    keys.watch(() => {
      const chosen = tabs.find((tab) => nameOf(tab) === keys.text("tab")) ?? tabs[0];
      for (const tab of tabs) {
        tab.ariaSelected = String(tab === chosen);
        tab.tabIndex = tab === chosen ? 0 : -1;
        document.getElementById(nameOf(tab)).hidden = tab !== chosen;
      }
    });
    tabs.forEach((tab, index) => {
      tab.onclick = () => keys.change({ tab: nameOf(tab) });
      // The list is one stop for Tab, and the arrows move within it.
      tab.onkeydown = ({ key, altKey, metaKey }) => {
        const next = { ArrowLeft: tabs.at(index - 1), ArrowRight: tabs[(index + 1) % tabs.length] }[key];
        if (!next || altKey || metaKey) return;
        next.click();
        next.focus();
      };
    });
  }
}

export function addCopyButtons() {
  for (const edit of document.querySelectorAll(".edit")) {
    const code = edit.querySelector("pre");
    const button = element("button", { className: "copy", ariaLive: "polite" }, "Copy");
    button.onclick = async () => {
      try {
        await navigator.clipboard.writeText(code.textContent);
        button.textContent = "Copied";
      } catch {
        // A page that is served over plain HTTP has no clipboard, so the reader copies the selection.
        getSelection().selectAllChildren(code);
        button.textContent = "Selected";
      }
      setTimeout(() => button.replaceChildren("Copy"), COPIED_MS);
    };
    edit.querySelector("figcaption").append(button);
  }
}
