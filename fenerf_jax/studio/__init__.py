"""The browser-based editor: a small HTTP server over the public API, and a single page."""
