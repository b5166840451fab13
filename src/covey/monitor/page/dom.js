// Text from peers reaches the page only through `write`, and so as text.
export const $ = (id) => document.getElementById(id);

/** Nodes are reused, and text is set only when it changes, so that focus and a selection survive an update. */
export function children(parent, ...tags) {
  while (parent.children.length > tags.length) parent.lastChild.remove();
  while (parent.children.length < tags.length) parent.append(document.createElement(tags[parent.children.length]));
  return [...parent.children];
}

export function list(parent, tag, items, show) {
  children(parent, ...items.map(() => tag)).forEach((node, index) => show(node, items[index]));
}

export function write(node, text, className) {
  if (node.textContent !== String(text)) node.textContent = text;
  if (className !== undefined) node.className = className;
}

/** `choices` are pairs of a value and its words. */
export function offer(select, choices) {
  const chosen = select.value;
  list(select, "option", choices, (option, [value, words]) => {
    write(option, words);
    option.value = value;
  });
  select.value = chosen;
  select.selectedIndex = Math.max(select.selectedIndex, 0);
}
