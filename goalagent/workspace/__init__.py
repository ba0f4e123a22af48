"""The folder that an agent works in: confined files and commands, and snapshots of what changed."""
