"""The sections of the report. Each `render_` function yields HTML fragments."""
