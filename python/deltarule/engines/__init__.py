"""The plugins for vLLM and SGLang, which `deltarule_switch` loads. See docs/engines.md."""
