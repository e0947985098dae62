// Text from a sandbox only ever becomes a text node.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {NoInfer<Partial<HTMLElementTagNameMap[Tag]>>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flatMap((it) => (it ? [it] : [])));
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Node[]} children
 */
export function draw(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  element.append(...children);
  return element;
}

/** @type {Map<string, string>} */
const shown = new Map();

/**
 * Redraws a part only if its data has changed, which keeps its focus and selection.
 * @param {string} id
 * @param {unknown} data
 * @param {() => Child[]} content
 */
export function show(id, data, content) {
  const text = JSON.stringify(data);
  if (shown.get(id) === text) return;
  shown.set(id, text);
  document.getElementById(id)?.replaceChildren(...content().flatMap((it) => (it ? [it] : [])));
}

/**
 * With whatever could hide or reorder text spelled out.
 * @param {string} text
 */
export function code(text) {
  const spelled = text.replace(
    /[\p{Cc}\p{Cf}]/gu,
    (it) => `\\u{${it.codePointAt(0)?.toString(16)}}`,
  );
  return make("code", {}, spelled);
}

/** @param {string} word */
export function chip(word, kind = word) {
  return make("span", { className: `chip ${kind}` }, word);
}

/** @param {number} ms */
export function duration(ms) {
  return ms < 999.5 ? `${ms.toFixed(ms && ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${(bytes / 1024 ** power).toFixed(power && 1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/**
 * Asks before an action, and stays open to show why it failed.
 * @param {string} title
 * @param {Child[]} fields
 * @param {() => Promise<unknown>} action
 */
export function confirm(title, fields, action) {
  const dialog = /** @type {HTMLDialogElement} */ (document.querySelector("dialog"));
  const trouble = make("p", { role: "alert" });
  const go = make("button", { className: "primary" }, "Confirm");
  const cancel = make("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const form = make(
    "form",
    {},
    make("h2", {}, title),
    ...fields,
    trouble,
    make("footer", {}, cancel, go),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    go.disabled = true;
    action()
      .then(() => dialog.close())
      .catch((error) => trouble.replaceChildren(error.message))
      .finally(() => (go.disabled = false));
  };
  dialog.replaceChildren(form);
  dialog.showModal();
}

/**
 * @param {string} label
 * @param {HTMLElement} input
 */
export function field(label, input) {
  return make("label", {}, label, input);
}
