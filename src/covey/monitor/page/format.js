const precise = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });

export function number(value) {
  if (value === undefined) return "–";
  const size = Math.abs(value);
  return size >= 1e9 || (size && size < 1e-4) ? value.toExponential(2) : precise.format(value);
}

export function bytes(value) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), units.length - 1);
  return `${(value / 1000 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export function clock(time, withDay = false) {
  const parts = withDay ? { month: "short", day: "numeric" } : { second: "2-digit" };
  return new Date(time * 1000).toLocaleString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23", ...parts });
}

export const seconds = (value) => `${value.toFixed(value < 10 ? 2 : 0)} s`;
