"""The benchmark behind `moe-ep bench`. Its modules are not part of the public API."""
