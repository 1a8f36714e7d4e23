// Starts the page's timelines and tables. `page/script.py` joins this module and its imports into one script.
// `d3` is the global that the library in `assets/vendor` defines.

import { Address } from "./address.js";
import { DeviceMenu } from "./controls.js";
import { Explorer, showDifference } from "./explorer.js";
import { payloadsIn } from "./payload.js";
import { Table } from "./table.js";

function showDeviceTable(root, address, devices) {
  const [present, absent] = [".present", ".absent"].map((part) => root.querySelector(part));
  const table = new Table(present);
  const contentOf = payloadsIn(root);
  let shown = null;
  address.watch(async () => {
    const content = await devices.current(contentOf);
    [present.hidden, absent.hidden] = [!content, Boolean(content)];
    if (content && content !== shown) table.show(content);
    shown = content;
  });
}

function scrollToSection(address) {
  document.getElementById(address.text("section"))?.scrollIntoView();
}

// A link along the top would replace all that follows the #, and lose the zoom. It changes only the section instead.
function keepStateOnLinks(address) {
  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = (event) => {
      event.preventDefault();
      address.change({ section: link.hash.slice(1) });
      document.querySelector(link.hash).focus({ preventScroll: true });
      scrollToSection(address);
    };
  }
}

async function start() {
  const address = new Address();
  const devices = new DeviceMenu(address);
  const explorers = [...document.querySelectorAll(".explorer")].map((root) => new Explorer(root, address, devices));
  for (const root of document.querySelectorAll(".difference")) showDifference(root, address, explorers);
  for (const root of document.querySelectorAll(".frame")) showDeviceTable(root, address, devices);
  devices.onSwitch((device) => explorers[0]?.changesForDevice(device));
  keepStateOnLinks(address);
  await address.show();
  scrollToSection(address);
  document.body.dataset.ready = Math.round(performance.now());
}

start();
