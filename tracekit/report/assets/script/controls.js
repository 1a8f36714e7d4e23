// The controls that say what is shown: the menu of devices, and the buttons that group memory.

// The menu along the top. Every section that is about one device follows it.
export class DeviceMenu {
  #address;
  #menu = document.querySelector("nav select");

  constructor(address) {
    this.#address = address;
    if (this.#menu) address.watch(() => this.#draw());
  }

  get #chosen() {
    const options = [...(this.#menu?.options ?? [])];
    return options.find(({ value }) => value === this.#address.text("device")) ?? options[0];
  }

  #draw() {
    const { value, text } = this.#chosen;
    this.#menu.value = value;
    for (const name of document.querySelectorAll(".device")) name.textContent = text;
    for (const part of document.querySelectorAll("[data-only]")) part.hidden = part.dataset.only !== value;
  }

  // Loads the chosen device's part of something. If another is chosen meanwhile, it loads that one's instead.
  async current(load) {
    const device = this.#chosen?.value;
    const loaded = await load(device);
    return device === this.#chosen?.value ? loaded : this.current(load);
  }

  // `changesForDevice(device)` gives the other changes to the address that go with a switch.
  onSwitch(changesForDevice) {
    this.#menu?.addEventListener("change", async ({ target: { value: device } }) => {
      this.#address.change({ device, ...(await changesForDevice(device)) });
    });
  }
}

// The buttons that say how memory is d3.group, under a timeline or above the flame graph of a diff.
export class GroupingButtons {
  #root;
  #address;
  #prefix;

  // The keys in the address start with `prefix`.
  constructor(root, address, prefix) {
    [this.#root, this.#address, this.#prefix] = [root, address, prefix];
    const change = (key, value) => address.change({ section: root.closest("section").id, [prefix + key]: value });
    for (const button of root.querySelectorAll("[data-by]")) button.onclick = () => change("by", button.dataset.by);
    for (const button of root.querySelectorAll("[data-switch]")) {
      button.onclick = () => change(button.dataset.switch, this.isOn(button.dataset.switch) ? null : "on");
    }
  }

  get by() {
    const offered = [...this.#root.querySelectorAll("[data-by]")].map(({ dataset }) => dataset.by);
    return offered.find((by) => by === this.#address.text(`${this.#prefix}by`)) ?? offered[0];
  }

  isOn(name) {
    return this.#address.text(this.#prefix + name) === "on";
  }

  draw() {
    for (const button of this.#root.querySelectorAll("[data-by], [data-switch]")) {
      const { by, switch: name } = button.dataset;
      button.ariaPressed = String(by ? by === this.by : this.isOn(name));
      if (name === "frames") button.hidden = this.by !== "stack";
    }
  }
}
