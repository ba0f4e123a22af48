"""Agent and Run: wiring the parts together, and driving a tree of goals."""
