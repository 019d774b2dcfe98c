"""Serves other frameworks' MoE layers. Importing `moe_ep` imports none of those frameworks."""
