"""The contract between a layer and its kernel. docs/plugins.md walks through it."""
