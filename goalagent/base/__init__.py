"""What every layer shares: errors, usage, JSON payloads, text handling and calling user code."""
