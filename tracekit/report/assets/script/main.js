// Starts the page's timelines and tables. `page/script.py` joins this module and its imports into one script.
// `d3` is the global that the library in `assets/vendor` defines.

import { Address, Keys } from "./address.js";
import { DeviceMenus } from "./controls.js";
import { showDifference } from "./difference.js";
import { Explorer } from "./explorer.js";
import { addCopyButtons, followSections, keepFoldsInAddress, keepTabsInAddress, scrollToSection } from "./layout.js";
import { payloadsIn } from "./payload.js";
import { Table } from "./table.js";

function showDeviceTable(root, address, devices) {
  const [present, absent] = [".present", ".absent"].map((part) => root.querySelector(part));
  const table = new Table(present, new Keys(address, root, `${root.parentElement.id}.`));
  const contentOf = payloadsIn(root);
  let shown = null;
  address.watch(async () => {
    const content = await devices.current(contentOf);
    [present.hidden, absent.hidden] = [!content, Boolean(content)];
    if (content && content !== shown) table.show(content);
    shown = content;
  });
}

async function start() {
  const address = new Address();
  const devices = new DeviceMenus(address);
  const explorers = [...document.querySelectorAll(".explorer")].map((root) => new Explorer(root, address, devices));
  for (const root of document.querySelectorAll(".difference")) showDifference(root, address, explorers);
  for (const root of document.querySelectorAll(".frame")) showDeviceTable(root, address, devices);
  devices.onSwitch((device) => explorers[0]?.changesForDevice(device));
  keepFoldsInAddress(address);
  keepTabsInAddress(address);
  followSections(address);
  addCopyButtons();
  await address.show();
  scrollToSection(address);
  document.body.dataset.ready = Math.round(performance.now());
}

start();
