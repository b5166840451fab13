// A scale has ticks, each a value with its label, and `share`, which places a value between 0 and 1.
import { number } from "./format.js";

function roundStep(least, most, count) {
  const size = Math.max(Math.abs(least), Math.abs(most));
  const rough = Math.max(most - least || size || 1, size * 1e-12, 1e-300) / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  return unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
}

const range = (low, high) => Array.from({ length: high - low + 1 }, (_, index) => low + index);

export function linear(least, most) {
  const step = roundStep(least, most, 4);
  const low = Math.floor(least / step), high = Math.max(Math.ceil(most / step), low + 1);
  const digits = String(Math.max(Math.abs(low), Math.abs(high))).length + 1;
  return {
    ticks: range(low, high).map((tick) => [tick * step, number(tick * step, digits)]),
    share: (value) => (value / step - low) / (high - low),
  };
}

/** Values within a decade or so get the ticks of a linear scale, since powers of ten would be too few. */
export function logarithmic(least, most) {
  let ticks = linear(least, most).ticks.filter(([value]) => value > 0);
  if (most > 10 * least) {
    const low = Math.floor(Math.log10(least)), high = Math.ceil(Math.log10(most)), stride = Math.ceil((high - low) / 5);
    const powers = range(0, Math.ceil((high - low) / stride)).map((index) => Number(`1e${low + index * stride}`));
    ticks = powers.filter((value) => value > 0 && value < Infinity).map((value) => [value, number(value)]);
  }
  const low = Math.log(Math.min(least, ticks[0][0])), high = Math.log(Math.max(most, ticks.at(-1)[0]));
  return { ticks, share: (value) => (Math.log(value) - low) / (high - low || 1) };
}

export function epochs(first, last, count) {
  const step = Math.max(roundStep(first, last, count), 1);
  return {
    ticks: range(Math.ceil(first / step), Math.floor(last / step)).map((tick) => [tick * step, number(tick * step)]),
    share: (epoch) => (last > first ? (epoch - first) / (last - first) : 0.5),
  };
}
