"""`python -m moe_ep` is the `moe-ep` command."""

from moe_ep.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
