// Decodes, smooths and averages curves. A curve is { x, y, resultsPerPoint }: two arrays of equal
// length, and the factor by which they were downsampled.

const MAX_BAND_POINTS = 400;

function decodeArray(base64, ArrayType) {
  return new ArrayType(Uint8Array.fromBase64(base64).buffer);
}

/** Returns `metric` against `axisKey` from `history`, which report_series.py encoded. */
export function decodeCurve(history, metric, axisKey) {
  const curve = { x: [], y: [], resultsPerPoint: 1 };
  const [, encodedAxis] = history.axes.find(([key]) => key === axisKey) ?? [];
  const [, encodedValues, encodedRows, resultCount] =
    history.metrics.find(([key]) => key === metric) ?? [];
  if (!encodedAxis || !encodedValues) return curve;
  const axisValues = decodeArray(encodedAxis, Float64Array);
  const rows = encodedRows ? decodeArray(encodedRows, Uint32Array) : null;
  const values = decodeArray(encodedValues, Float64Array);
  curve.resultsPerPoint = resultCount / values.length;
  for (const [index, y] of values.entries()) {
    const x = axisValues[rows?.[index] ?? index];
    if (Number.isNaN(x)) continue;
    curve.x.push(x);
    curve.y.push(y);
  }
  return curve;
}

/** Returns the curve in which each value is the mean of the latest `resultCount` results. */
export function smoothCurve(curve, resultCount) {
  const pointCount = Math.round(resultCount / curve.resultsPerPoint);
  if (pointCount <= 1) return curve;
  // A running sum would lose the later values to rounding after one huge value.
  const y = curve.y.map((_, index) => {
    const values = curve.y.slice(Math.max(0, index + 1 - pointCount), index + 1);
    return computeSum(values) / values.length;
  });
  return { ...curve, y };
}

/**
 * Returns the mean of `curves` as { x, y, low, high, counts }, with its 95% confidence interval.
 *
 * Each curve is interpolated, but never extrapolated. `marginFactors[n]` is the margin for n
 * samples with a standard deviation of 1.
 */
export function computeBand(curves, marginFactors) {
  const allX = [...new Set(curves.flatMap((curve) => curve.x))].sort((a, b) => a - b);
  const stride = Math.ceil(allX.length / MAX_BAND_POINTS);
  const extremeX = new Set(
    curves.flatMap((curve) =>
      getRange(curve.y).map((extreme) => curve.x[curve.y.indexOf(extreme)]),
    ),
  );
  const x = allX.filter(
    (value, index) => index % stride === 0 || index === allX.length - 1 || extremeX.has(value),
  );
  const interpolatedCurves = curves.map((curve) => interpolateCurve(curve, x));
  const band = { x, y: [], low: [], high: [], counts: [] };
  for (const index of x.keys()) {
    const samples = interpolatedCurves
      .map((values) => values[index])
      .filter((value) => value !== null);
    const mean = computeSum(samples) / samples.length;
    const variance =
      computeSum(samples.map((value) => (value - mean) ** 2)) / Math.max(1, samples.length - 1);
    const margin = marginFactors[samples.length] * Math.sqrt(variance);
    band.y.push(mean);
    band.low.push(mean - margin);
    band.high.push(mean + margin);
    band.counts.push(samples.length);
  }
  return band;
}

/** Returns [minimum, maximum] of `numbers`. Math.min(...numbers) would overflow the stack. */
export function getRange(numbers) {
  return [
    numbers.reduce((a, b) => Math.min(a, b), Infinity),
    numbers.reduce((a, b) => Math.max(a, b), -Infinity),
  ];
}

function computeSum(numbers) {
  return numbers.reduce((sum, number) => sum + number, 0);
}

/** Returns the value of `curve` at each of the ascending `positions`, or null outside its range. */
function interpolateCurve(curve, positions) {
  const points = curve.x.map((x, index) => ({ x, y: curve.y[index] })).sort((a, b) => a.x - b.x);
  let index = 0;
  return positions.map((x) => {
    while (index < points.length && points[index].x < x) index += 1;
    const previous = points[index - 1];
    const next = points[index];
    if (next?.x === x) return next.y;
    if (!previous || !next) return null;
    return previous.y + ((next.y - previous.y) * (x - previous.x)) / (next.x - previous.x);
  });
}
