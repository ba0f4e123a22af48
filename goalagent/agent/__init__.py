"""The tool-calling worker: its loop, tools, journal and compaction."""
