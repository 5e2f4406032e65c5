"""Users' files, templates and task presets."""
