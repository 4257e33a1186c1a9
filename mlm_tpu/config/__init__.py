"""The typed config, and how YAML, presets and overrides become one."""
