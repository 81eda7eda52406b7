"""Integer geometry: grids, index sets, layouts, windows and routes. Imports no torch."""
