// The controls that say what is shown: the menus of devices, and the buttons that group memory.

// Each panel that is about one device has a menu, and they all show the same device.
export class DeviceMenus {
  #address;
  #menus = [...document.querySelectorAll(".panel-head select")];

  constructor(address) {
    this.#address = address;
    if (this.#menus.length) address.watch(() => this.#draw());
  }

  // A page of one device has no menu, and then this is undefined.
  get #chosen() {
    const devices = [...(this.#menus[0]?.options ?? [])].map(({ value }) => value);
    return devices.find((device) => device === this.#address.text("device")) ?? devices[0];
  }

  #draw() {
    for (const menu of this.#menus) menu.value = this.#chosen;
    for (const part of document.querySelectorAll("[data-only]")) part.hidden = part.dataset.only !== this.#chosen;
  }

  // Loads the chosen device's part of something. If another is chosen meanwhile, it loads that one's instead.
  async current(load) {
    const device = this.#chosen;
    const loaded = await load(device);
    return device === this.#chosen ? loaded : this.current(load);
  }

  // `changesForDevice(device)` gives the other changes to the address that go with a switch.
  onSwitch(changesForDevice) {
    for (const menu of this.#menus) {
      menu.onchange = async () => {
        const device = menu.value;
        this.#address.change({ section: menu.closest(".panel").id, device, ...(await changesForDevice(device)) });
      };
    }
  }
}

// The buttons that say how memory is grouped, under a timeline or above the flame graph of a diff.
export class GroupingButtons {
  #root;
  #keys;

  constructor(root, keys) {
    [this.#root, this.#keys] = [root, keys];
    // Another grouping has other boxes, so none of them stays widened.
    const change = (key, value) => keys.change({ [key]: value, drill: null });
    for (const button of root.querySelectorAll("[data-by]")) button.onclick = () => change("by", button.dataset.by);
    for (const button of root.querySelectorAll("[data-switch]")) {
      button.onclick = () => change(button.dataset.switch, this.isOn(button.dataset.switch) ? null : "on");
    }
  }

  // Returns the grouping that the address asks for, or else the `usual` one.
  by(usual) {
    const offered = [...this.#root.querySelectorAll("[data-by]")].map(({ dataset }) => dataset.by);
    return offered.find((by) => by === this.#keys.text("by")) ?? usual;
  }

  isOn(name) {
    return this.#keys.text(name) === "on";
  }

  draw(chosen) {
    for (const button of this.#root.querySelectorAll("[data-by], [data-switch]")) {
      const { by, switch: name } = button.dataset;
      button.ariaPressed = String(by ? by === chosen : this.isOn(name));
      if (name === "frames") button.hidden = chosen !== "stack";
    }
  }
}
