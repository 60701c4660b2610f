"""Configuration: the typed schema, its validation, and the loading of presets."""
