"""The safetensors API, as thin calls into the native one."""
