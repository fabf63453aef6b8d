"""Forward models: traced, black-box and emulated simulators."""
