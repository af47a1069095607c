"""The SVG pictures of the Markdown reports. Only `canvas` imports matplotlib, and only when one has to be drawn."""
