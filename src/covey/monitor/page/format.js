const formats = new Map();

/** A large number keeps all its digits before the point. */
export function number(value, digits = 6) {
  if (value === undefined) return "–";
  if (Number.isNaN(value)) return "not finite";
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-6)) return value.toExponential(digits - 1).replace(/\.?0*e/, "e");
  const maximumSignificantDigits = Math.max(digits, Math.floor(Math.log10(size)) + 1);
  if (!formats.has(maximumSignificantDigits)) {
    formats.set(maximumSignificantDigits, new Intl.NumberFormat("en", { maximumSignificantDigits }));
  }
  return formats.get(maximumSignificantDigits).format(value || 0);
}

export function bytes(value) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), units.length - 1);
  return `${(value / 1000 ** power).toFixed(power ? 1 : 0)}\u00a0${units[power]}`;
}

const hours = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const today = new Intl.DateTimeFormat([], { ...hours, second: "2-digit" });
const anyDay = new Intl.DateTimeFormat([], { ...hours, month: "short", day: "numeric" });
export const clock = (time, now) => (now - time > 12 * 3600 ? anyDay : today).format(time * 1000);

export function duration(value) {
  const [unit, length] = [["days", 86400], ["hours", 3600], ["minutes", 60]].find(([, size]) => value >= 2 * size) ?? ["s", 1];
  return `${number(Math.round(value / length))}\u00a0${unit}`;
}

export const seconds = (value) => `${value.toFixed(value < 10 ? 2 : 0)}\u00a0s`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const sentence = (...parts) => parts.filter(Boolean).join(", ");

/** The latest value of a metric, of the run or of a peer. */
export function metricOf(owner, name) {
  if (owner.non_finite.includes(name)) return NaN;
  return Object.hasOwn(owner.metrics, name) ? owner.metrics[name] : undefined;
}
