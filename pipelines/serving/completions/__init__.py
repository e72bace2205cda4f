"""OpenAI's API for a language model: answered here, or forwarded to llama.cpp or vLLM."""
