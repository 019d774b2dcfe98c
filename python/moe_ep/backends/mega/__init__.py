"""The mega kernel configs of flashinfer.moe_ep, as options of the fused kernel."""
