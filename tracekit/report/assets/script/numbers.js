// The arithmetic that D3 lacks, or does too slowly for a long history.

export function clamped(value, least, most) {
  return Math.max(least, Math.min(most, value));
}

export function areSame(values, others) {
  return values.every((value, index) => value === others?.[index]);
}

export function runningSums(steps) {
  const sums = Float64Array.from(steps);
  for (let index = 1; index < sums.length; index++) sums[index] += sums[index - 1];
  return sums;
}
