"""Pure functions on the safetensors format. No input or output happens here."""
