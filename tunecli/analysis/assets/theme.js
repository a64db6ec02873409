// The charts' colours. Plotly cannot read CSS variables, so these mirror report.css.

const LIGHT_THEME = {
  series: [
    "#2563eb",
    "#ea7317",
    "#0e9f6e",
    "#d6336c",
    "#7c3aed",
    "#0891b2",
    "#a16207",
    "#475569",
    "#84a80b",
    "#e879f9",
  ],
  ramp: ["#d5dbe3", "#bccbdc", "#9db9d9", "#7ba5d8", "#568cd8", "#3570d4", "#1d4fb8", "#ea7317"],
  secondary: "#c3cad4",
  grid: "#edf0f4",
  text: "#3b4656",
  surface: "#ffffff",
};
const DARK_THEME = {
  series: [
    "#60a5fa",
    "#fb923c",
    "#34d399",
    "#f472b6",
    "#a78bfa",
    "#22d3ee",
    "#eab308",
    "#cbd5e1",
    "#a3e635",
    "#f87171",
  ],
  ramp: ["#343d4b", "#3a4a62", "#3f5a80", "#466ca3", "#5083c9", "#649ff0", "#93c0ff", "#fb923c"],
  secondary: "#4d5969",
  grid: "#29313d",
  text: "#c5cdd8",
  surface: "#1a2029",
};

export const SERIES_COLOR_COUNT = LIGHT_THEME.series.length;
export const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");
export const narrowScreenQuery = matchMedia("(width <= 640px)");

export function getTheme() {
  return darkModeQuery.matches ? DARK_THEME : LIGHT_THEME;
}

export function getSeriesColor(index) {
  return getTheme().series[index % SERIES_COLOR_COUNT];
}
