// Brings what is shown up to date in place, so that a refresh keeps the focus, the scroll and a selection.

/** @type {(node: Node) => string | undefined} */
const keyOf = (node) => (node instanceof HTMLElement ? node.dataset.key : undefined);

/** @type {(shown: Node, wanted: Node) => void} */
function update(shown, wanted) {
  if (!(shown instanceof Element && wanted instanceof Element)) {
    if (shown.nodeValue !== wanted.nodeValue) shown.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  patch(shown, [...wanted.childNodes]);
}

/**
 * A child with a `data-key` is matched by that, and any other by its place.
 * @param {Element} parent
 * @param {(Node | string)[]} children
 */
export function patch(parent, children) {
  const keyed = new Map([...parent.childNodes].map((node) => [keyOf(node), node]));
  const unkeyed = [...parent.childNodes].filter((node) => keyOf(node) === undefined);
  const wanted = children.map((child) => {
    const node = typeof child === "string" ? document.createTextNode(child) : child;
    const key = keyOf(node);
    const shown = key === undefined ? unkeyed.shift() : keyed.get(key);
    keyed.delete(key);
    if (shown?.nodeName !== node.nodeName) return node;
    update(shown, node);
    return shown;
  });
  const kept = new Set(wanted);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  // Moving a node would take its focus away, so only those that are out of place are inserted.
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}
